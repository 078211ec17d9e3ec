#!/bin/sh
# Runs a command in a network namespace that has loopback alone. Where it cannot have one, it runs nothing.
set -eu
[ "$(id -u)" = 0 ] && namespaces=-nu || namespaces=-rnu
if ! unshare $namespaces true 2>/dev/null; then
  echo "Skipped: this needs 'unshare $namespaces', to keep the bucket's libraries off the network."
  exit 0
fi
# Several hosts find each other by this machine's name, so that must lead to loopback too.
exec unshare $namespaces python3 -c '
import fcntl, os, socket, struct, sys
SET_FLAGS, UP_AND_RUNNING = 0x8914, 0x41
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP_AND_RUNNING))
socket.sethostname("localhost")
os.execvp(sys.argv[1], sys.argv[1:])
' "$@"
