// The output is computed in blocks that stay in the L1 cache. A broadcast input is written out a block at a time, so
// that loops see only dense arrays.
#include "plugins/math/program.hpp"

#include <algorithm>
#include <optional>

#include "plugins/common/thread_work.hpp"

namespace tenon {
namespace {

/// Long enough to hide the cost of calling a loop, and short enough for a dozen buffers to share L1.
constexpr int64_t usual_block = 512;

/// A run that is worth a call to fill it with wide vectors.
constexpr int64_t long_run = 32;

template <class T>
void fill(T* to, int64_t count, T item) {
  std::fill_n(to, count, item);
}

/// Reads an input as if it had the output's shape.
class Broadcast {
 public:
  Broadcast(TypeView input, const Shape& shape)
      : walk_(shape, {broadcast_strides(input.shape(), shape)}), dtype_(input.dtype()) {
    const Shape own = input.shape();
    const auto* first_varying = std::find_if(own.begin(), own.end(), [](int64_t size) { return size != 1; });
    period_ = shape.product(shape.size() - static_cast<int>(own.end() - first_varying));
  }

  /// The elements repeat after this many positions.
  int64_t period() const { return period_; }

  /// The elements at `count` positions, which are put in `buffer` unless they lie together in the input.
  const void* read(const void* input, int64_t begin, int64_t count, void* buffer) const {
    const void* found = buffer;
    dispatch_size(dtype_, [&]<class Bits>(Bits) {
      using T = std::conditional_t<sizeof(Bits) == sizeof(float), float, Bits>;
      T* to = static_cast<T*>(buffer);
      const auto fill_run = vectorized<T, fill<T>>();
      const bool repeats = walk_.inner_stride(0) == 0;
      walk_.runs(begin, begin + count, [&](const Walk<1>::Offsets& at, int64_t length) {
        const T* from = static_cast<const T*>(input) + at[0];
        if (repeats) {
          length >= long_run ? fill_run(to, length, *from) : fill<T>(to, length, *from);
          to += length;
        } else if (length == count) {
          found = from;
        } else {
          to = std::copy_n(from, length, to);
        }
      });
    });
    return found;
  }

 private:
  Walk<1> walk_;
  DType dtype_;
  int64_t period_;
};

struct Input {
  int64_t element_size;
  std::optional<Broadcast> broadcast;
  bool same_in_every_block = false;
};

class Program {
 public:
  Program(Prepare& p, std::vector<Step> steps)
      : steps_(std::move(steps)), count_(p.output(0).count()), output_size_(size_of(p.output(0).dtype())) {
    int64_t widest = steps_.size() > 1 ? sizeof(float) : output_size_;  // chains hold floats and bools
    int64_t period = 1;
    for (int i = 0; i < p.input_count(); ++i) {
      Input& input = inputs_.emplace_back(Input{size_of(p.input(i).dtype())});
      widest = std::max(widest, input.element_size);
      if (p.input(i).count() == count_) {
        if (input.element_size == output_size_) p.may_overwrite(0, i);
        continue;
      }
      input.broadcast.emplace(p.input(i), p.output(0).shape());
      if (input.broadcast->period() <= 2 * usual_block) period = std::max(period, input.broadcast->period());
      buffered_ = true;
    }
    // With a whole number of periods in a block, a scalar or a bias is written out only once.
    block_ = std::min(count_, std::max<int64_t>(usual_block / period, 1) * period);
    for (Input& input : inputs_) input.same_in_every_block = input.broadcast && block_ % input.broadcast->period() == 0;

    int64_t total_cost = 0;
    for (const Step& step : steps_) total_cost += step.loop.cost;
    blocks_ = ceil_div(count_, block_);
    grain_ = ceil_div(min_thread_elements, total_cost * block_);
    buffered_ = buffered_ || steps_.size() > 1;
    buffer_bytes_ = buffered_ ? round_up(block_ * widest, 64) : 0;
    thread_bytes_ = buffer_bytes_ * static_cast<int64_t>(inputs_.size() + steps_.size());
    buffers_ = p.scratch<std::byte>(thread_bytes_ * thread_count());
  }

  void operator()(const Call& call) const {
    if (blocks_ < 2 * grain_) return run(call, 0, count_, buffers_(call));
    parallel_for(blocks_, grain_, [&](int64_t first, int64_t last, int thread) {
      run(call, first * block_, std::min(last * block_, count_), buffers_(call) + thread * thread_bytes_);
    });
  }

 private:
  void run(const Call& call, int64_t begin, int64_t end, std::byte* buffers) const {
    const void* values[max_program_values];
    const int64_t block = buffered_ ? block_ : end - begin;
    for (int64_t at = begin; at < end; at += block) {
      const int64_t count = std::min(block, end - at);
      int next = 0;
      for (const Input& input : inputs_) {
        const std::byte* data = call.input(next).raw();
        if (!input.broadcast) {
          values[next] = data + at * input.element_size;
        } else if (at == begin || !input.same_in_every_block) {
          values[next] = input.broadcast->read(data, at, count, buffers + next * buffer_bytes_);
        }
        ++next;
      }
      for (const Step& step : steps_) {
        const void* operands[max_operands];
        for (size_t k = 0; k < step.operands.size(); ++k) operands[k] = values[step.operands[k]];
        const bool last = &step == &steps_.back();
        std::byte* result = last ? call.output(0).raw() + at * output_size_ : buffers + next * buffer_bytes_;
        step.loop.run(operands, result, count, step.parameters);
        values[next++] = result;
      }
    }
  }

  std::vector<Step> steps_;
  std::vector<Input> inputs_;
  int64_t count_;
  int64_t output_size_;
  bool buffered_ = false;
  int64_t block_;
  int64_t blocks_;
  int64_t grain_;
  int64_t buffer_bytes_;
  int64_t thread_bytes_;
  Scratch<std::byte> buffers_;
};

}  // namespace

Run prepare_program(Prepare& p, const std::vector<Step>& steps) {
  if (p.output(0).count() == 0) return [](Call&) {};
  return Program(p, steps);
}

}  // namespace tenon
