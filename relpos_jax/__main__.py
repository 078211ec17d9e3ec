from relpos_jax.cli.main import main

main()
