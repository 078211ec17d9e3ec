// The two functions that XLA calls, as backend.py declares them. They share the heads of every lane among threads.

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "head.h"
#include "xla/ffi/api/ffi.h"

namespace relpos {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;

// An array of shape [B, length, H, D], at one lane and head.
Matrix of_head(const Buffer& x, Index lane, Index head) {
  auto shape = x.dimensions();
  Index step = shape[2] * shape[3];
  return {static_cast<float*>(x.untyped_data()) + lane * shape[1] * step + head * shape[3], shape[1], shape[3], step};
}

// A table of shape [B or 1, H or 1, N, D].
Matrix of_table(const Buffer& x, Index lane, Index head) {
  auto shape = x.dimensions();
  Index number = lane % shape[0] * shape[1] + head % shape[1];
  return {static_cast<float*>(x.untyped_data()) + number * shape[2] * shape[3], shape[2], shape[3], shape[3]};
}

Arrays arrays(const Buffer* x, Index lane, Index head) {
  return {of_head(x[0], lane, head),  of_head(x[1], lane, head),  of_head(x[2], lane, head),
          of_table(x[3], lane, head), of_table(x[4], lane, head), of_table(x[5], lane, head),
          of_table(x[6], lane, head), of_table(x[7], lane, head)};
}

// The start of a lane in an array of shape [B, ...].
template <typename T>
const T* of_lane(const Buffer& x, Index lane) {
  return static_cast<const T*>(x.untyped_data()) + lane * (x.element_count() / x.dimensions()[0]);
}

// Runs `task` for each number below `count`, on this thread and on any of `helpers` that start in time.
// One thread does the whole of a task, so the result does not depend on how many there are.
ffi::Error share_out(ffi::ThreadPool pool, Index helpers, Index count, std::function<void(Head&, Index)> task) {
  struct Progress {
    std::atomic<Index> taken{0}, done{0};
    std::atomic<bool> out_of_memory{false};
  };
  auto progress = std::make_shared<Progress>();  // A helper may start after this call has returned.
  auto work = [progress, count, &task] {
    Head head;
    for (Index number; (number = progress->taken++) < count; ++progress->done) {
      try {
        task(head, number);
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

// The arguments are the eight `Arrays`, then first, last, the key mask and the seeds. It returns the output and each
// row's peak and total. Given the gradients of the output and of log(total) as well, it returns those of the eight.
ffi::Error attend(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results, Index first_offset,
                  double scale, double dropout_rate, Index devices) {
  std::vector<Buffer> in, out;
  for (size_t i = 0; i < arguments.size(); ++i) in.push_back(*arguments.get<Buffer>(i));
  for (size_t i = 0; i < results.size(); ++i) out.push_back(**results.get<Buffer>(i));
  Index lanes = in[0].dimensions()[0], heads = in[0].dimensions()[2];
  return share_out(pool, pool.num_threads() / devices - 1, lanes * heads, [&](Head& head, Index number) {
    Index b = number / heads, h = number % heads;
    Setting setting{of_lane<int32_t>(in[8], b),
                    of_lane<int32_t>(in[9], b),
                    of_lane<bool>(in[10], b),
                    dropout_rate > 0 ? of_lane<uint32_t>(in[11], b) + h : nullptr,
                    heads,
                    first_offset,
                    scale,
                    dropout_rate};
    if (out.size() == 2)
      head.forward(arrays(in.data(), b, h), setting, of_head(out[0], b, h), of_head(out[1], b, h));
    else
      head.backward(arrays(in.data(), b, h), setting, of_head(in[12], b, h), of_head(in[13], b, h),
                    arrays(out.data(), b, h));
  });
}

}  // namespace
}  // namespace relpos

XLA_FFI_DEFINE_HANDLER_SYMBOL(relpos_attend, relpos::attend,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<int64_t>("first_offset")
                                  .Attr<double>("scale")
                                  .Attr<double>("dropout_rate")
                                  .Attr<int64_t>("devices"));
