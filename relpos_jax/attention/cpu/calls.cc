// The functions that XLA calls, as backend.py and product.py declare them.
// They share the work among threads.

#include <atomic>
#include <memory>
#include <thread>
#include <variant>

#include "head.h"
#include "xla/ffi/api/ffi.h"

namespace relpos {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Indices = ffi::Span<const Index>;

// An array of shape [B, length, H, D], at one example and head.
Matrix of_head(const Buffer& x, Index example, Index head) {
  auto shape = x.dimensions();
  Index step = shape[2] * shape[3];
  return {static_cast<float*>(x.untyped_data()) + example * shape[1] * step + head * shape[3], shape[1], shape[3],
          step};
}

// A table of shape [B or 1, H or 1, N, D], or a ring buffer.
Matrix of_table(const Buffer& x, Index example, Index head) {
  auto shape = x.dimensions();
  Index number = example % shape[0] * shape[1] + head % shape[1];
  return {static_cast<float*>(x.untyped_data()) + number * shape[2] * shape[3], shape[2], shape[3], shape[3]};
}

// At one of `heads`. Fewer heads of keys and values each serve a group of those.
Arrays arrays(const Buffer* x, Index example, Index head, Index heads, bool in_rings) {
  auto in_groups = [&](const Buffer& x) { return of_head(x, example, head * x.dimensions()[2] / heads); };
  auto packed = [&](const Buffer& x) {
    return in_rings ? of_table(x, example, head * x.dimensions()[1] / heads) : in_groups(x);
  };
  auto table = [&](int number) { return of_table(x[number], example, head); };
  return {in_groups(x[0]), packed(x[1]), packed(x[2]), table(3), table(4),
          table(5),        table(6),     table(7),     table(8), table(9)};
}

// The start of an example in an array of shape [B, ...].
template <typename T>
const T* of_example(const Buffer& x, Index example) {
  return static_cast<const T*>(x.untyped_data()) + example * (x.element_count() / x.dimensions()[0]);
}

// Runs `task` for each number below `count`, on this thread and on any of `helpers` that start in time.
// It is given its thread's `Workspace`.
template <typename Workspace, typename Task>
ffi::Error share_out(ffi::ThreadPool pool, Index helpers, Index count, const Task& task) {
  struct Progress {
    std::atomic<Index> taken{0}, done{0};
    std::atomic<bool> out_of_memory{false};
  };
  auto progress = std::make_shared<Progress>();  // A helper may start after this call has returned.
  auto work = [progress, count, &task] {
    Workspace workspace;
    for (Index number; (number = progress->taken++) < count; ++progress->done) {
      try {
        task(workspace, number);
      } catch (const std::bad_alloc&) {
        progress->out_of_memory = true;
      }
    }
  };
  for (Index i = 0; i < std::min(helpers, count - 1); ++i) pool.Schedule(decltype(work)(work));
  work();
  while (progress->done < count) std::this_thread::yield();
  if (progress->out_of_memory) return ffi::Error(ffi::ErrorCode::kResourceExhausted, "Out of memory in attention.");
  return ffi::Error::Success();
}

// How many shares to make of each head in a forward pass, whose result is the same for any number.
Index forward_shares(Index threads, Index heads, Index queries) {
  constexpr Index kTasksForAThread = 8;  // So that none waits long for the last.
  Index wanted = threads > 1 ? ceil_div(kTasksForAThread * threads, heads) : 1;
  return std::min(wanted, ceil_div(queries, Share::kBlock));
}

// The arguments are the ten `Arrays`, then first, last, the oldest slot, the key mask and the seeds. It returns the
// output and each row's peak and total. Given the gradients of the output and of the total as well, it returns those
// of the ten, where all but that of q have a head for each share.
ffi::Error attend(ffi::ThreadPool pool, Index devices, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  Index first_offset, double scale, double dropout_rate, uint32_t dropout_step) {
  std::vector<Buffer> in, out;
  for (size_t i = 0; i < arguments.size(); ++i) in.push_back(*arguments.get<Buffer>(i));
  for (size_t i = 0; i < results.size(); ++i) out.push_back(**results.get<Buffer>(i));
  auto shape = in[0].dimensions();
  Index examples = shape[0], heads = shape[2], threads = pool.num_threads() / devices;
  bool is_forward = out.size() == 2, in_rings = in[12].element_count() > 0;
  Index shares = is_forward ? forward_shares(threads, examples * heads, shape[1]) : out[1].dimensions()[2] / heads;

  return share_out<Head>(pool, threads - 1, examples * heads * shares, [&](Head& head, Index number) {
    // The last heads go first, because under ALiBi they see the most keys.
    Index b = number % examples, task = heads * shares - 1 - number / examples, h = task / shares;
    Index reach = h % in[10].dimensions()[1] * shape[1];
    Share share{task % shares, shares};
    Arrays x = arrays(in.data(), b, h, heads, in_rings);
    Setting setting{of_example<int32_t>(in[10], b) + reach,
                    of_example<int32_t>(in[11], b) + reach,
                    of_example<bool>(in[13], b),
                    dropout_rate > 0 ? of_example<uint32_t>(in[14], b) + h : nullptr,
                    in[13].dimensions()[1],
                    in_rings ? *static_cast<const int32_t*>(in[12].untyped_data()) : 0,
                    heads,
                    first_offset,
                    scale,
                    dropout_rate,
                    dropout_step};
    if (is_forward)
      head.forward(x, setting, share, of_head(out[0], b, h), of_head(out[1], b, h));
    else
      head.backward(x, setting, share, of_head(in[15], b, h), of_head(in[16], b, h),
                    arrays(out.data(), b, task, heads * shares, false));
  });
}

// x w, for a vector x whose length four divides. Each row of `sums` gets the sum over a share of the rows of w.
ffi::Error multiply_vector(ffi::ThreadPool pool, Index devices, ffi::BufferR3<ffi::F32> x, ffi::BufferR2<ffi::F32> w,
                           ffi::ResultBufferR3<ffi::F32> sums) {
  Index rows = w.dimensions()[0], columns = w.dimensions()[1], quarter = rows / 4, shares = sums->dimensions()[1];
  Rows weights{Matrix{w.typed_data(), rows, columns, columns}};
  Matrix all{sums->typed_data(), shares, columns, columns};

  return share_out<std::monostate>(pool, pool.num_threads() / devices - 1, shares, [&](std::monostate, Index share) {
    float* own = zeroed(all.slice({share, share + 1}))[0];
    for (Index i = quarter * share / shares; i < quarter * (share + 1) / shares; ++i)
      add_multiples(load_apart(x.typed_data() + i, quarter), weights.of_quarters({0, rows}, i, nullptr), own, columns);
  });
}

// c = a b, for a grid of matrices. Each of `steps` has those of the grid's two axes, of the rows and of the columns.
ffi::Error multiply_matrices(ffi::ThreadPool pool, Index devices, Buffer a, Buffer b, ffi::Result<Buffer> c,
                             Indices sizes, Indices a_steps, Indices b_steps, Indices c_steps) {
  constexpr Index kMostRows = 84 * kBlockRows, kLeastRows = 8 * kBlockRows, kColumns = 2 * kChunk;
  Index matrices = sizes[0] * sizes[1], rows = sizes[2], depth = sizes[3], columns = sizes[4];
  Index threads = std::max<Index>(pool.num_threads() / devices, 1), across = ceil_div(columns, kColumns);
  Index height = std::clamp(ceil_div(rows, ceil_div(threads, matrices * across)), kLeastRows, kMostRows);
  Index down = ceil_div(rows, height);

  return share_out<TileProduct>(pool, threads - 1, matrices * down * across, [&](TileProduct& product, Index number) {
    Index matrix = number / (down * across), i = number / across % down * height, j = number % across * kColumns;
    auto view = [&](const Buffer& x, Indices steps, Index rows, Index columns) {
      Index start = matrix / sizes[1] * steps[0] + matrix % sizes[1] * steps[1];
      return Matrix{static_cast<float*>(x.untyped_data()) + start, rows, columns, steps[2], steps[3]};
    };
    Range own_rows{i, std::min(i + height, rows)}, own_columns{j, std::min(j + kColumns, columns)};
    product(view(a, a_steps, rows, depth).slice(own_rows), view(b, b_steps, depth, columns).slice_columns(own_columns),
            view(*c, c_steps, rows, columns).slice(own_rows).slice_columns(own_columns));
  });
}

// Each function starts with XLA's threads, and the number of devices that share them.
auto with_threads() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<int64_t>("devices"); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(relpos_attend, attend,
                              with_threads()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<int64_t>("first_offset")
                                  .Attr<double>("scale")
                                  .Attr<double>("dropout_rate")
                                  .Attr<uint32_t>("dropout_step"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    relpos_multiply, multiply_vector,
    with_threads().Arg<ffi::BufferR3<ffi::F32>>().Arg<ffi::BufferR2<ffi::F32>>().Ret<ffi::BufferR3<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(relpos_einsum, multiply_matrices,
                              with_threads()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Ret<Buffer>()
                                  .Attr<Indices>("sizes")
                                  .Attr<Indices>("a")
                                  .Attr<Indices>("b")
                                  .Attr<Indices>("c"));

}  // namespace relpos
