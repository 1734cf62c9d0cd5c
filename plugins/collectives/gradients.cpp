// What data-parallel training emits: gradients summed in buckets while the backward pass goes on, and their norm.
#include <map>
#include <mutex>

#include "plugins/collectives/groups.hpp"

namespace tenon {
namespace {

constexpr TypeSet reals = DType::float32 | DType::float64;

/// The memory of a bucket is not the plan's, since a run that fails frees that while a transfer may still write. It
/// has a row for each member if the sums are scattered, and otherwise one. A row has its part of each tensor in turn.
using Bucket = std::shared_ptr<std::vector<std::byte>>;

/// The buckets between their start and their finish.
class Tickets {
 public:
  int64_t issue(Bucket bucket) {
    const std::lock_guard lock(mutex_);
    buckets_[++last_] = std::move(bucket);
    return last_;
  }

  Bucket redeem(int64_t ticket) {
    const std::lock_guard lock(mutex_);
    const auto entry = buckets_.extract(ticket);
    require(!entry.empty(), "no bucket has been started with the ticket ", ticket);
    return entry.mapped();
  }

 private:
  std::mutex mutex_;
  std::map<int64_t, Bucket> buckets_;
  int64_t last_ = 0;
} tickets;

Run start_bucket(Prepare& p) {
  const Group group = group_of(p);
  const bool scatters = p.attribute<bool>("scatter");
  const bool overlaps = p.attribute<bool>("overlap");
  const int rows = scatters ? group.size : 1;
  Transfer transfer{"the sum of the gradients", group, p.input(0).dtype(), 0};
  for (int i = 0; i < p.input_count(); ++i) transfer.count += ceil_div(p.input(i).count(), rows);
  const int64_t element = size_of(transfer.dtype);
  const int64_t row_bytes = transfer.count * element;
  const Bucket bucket =
      p.shared(to_text(row_bytes), [&] { return std::make_shared<std::vector<std::byte>>(rows * row_bytes); });

  return [=](Call& call) {
    int64_t column = 0;
    for (int i = 0; i < call.input_count(); ++i) {
      const TensorView x = call.input(i);
      const auto bytes = static_cast<int64_t>(x.bytes());
      const int64_t part = ceil_div(x.count(), rows) * element;
      for (int row = 0; row < rows; ++row) {
        const int64_t first = std::min(row * part, bytes);
        std::byte* cell = bucket->data() + row * row_bytes + column;
        std::fill(std::copy(x.raw() + first, x.raw() + std::min(first + part, bytes), cell), cell + part, std::byte{0});
      }
      column += part;
    }
    const auto sum = [=] { (scatters ? reduce_scatter : all_reduce)(transfer, Reduction::sum, bucket->data()); };
    overlaps ? in_background(sum) : sum();
    *call.out<int64_t>(0) = tickets.issue(bucket);
  };
}

void finish_bucket_shape(Infer& c) {
  require(c.output_count() == c.input_count() - 1, "it has ", c.output_count(), " outputs for ", c.input_count() - 1,
          " tensors");
  const Dim size = stated_size(c);
  const bool scatters = c.attribute<bool>("scatter");
  require(size.known() || !scatters, "a bucket that is scattered needs the size of its groups");
  for (int i = 0; i < c.output_count(); ++i) {
    const Dims dims = c.input(i + 1).dims();
    c.set(i, scatters ? Dims{(dims.product() + size - 1) / size} : dims);
  }
}

void finish_bucket(Call& call) {
  const Bucket bucket = tickets.redeem(call.input(0).scalar<int64_t>());
  finish_background();
  size_t column = 0;
  for (int i = 0; i < call.output_count(); ++i) {
    const TensorView sum = call.output(i);
    require(column + sum.bytes() <= bucket->size(), "the bucket has only ", bucket->size(), " bytes");
    std::copy_n(bucket->data() + column, sum.bytes(), sum.raw());
    column += sum.bytes();
  }
}

Values expand_joint_norm(Rule& r) {
  const auto copies = r.attribute<Ints>("copies");
  const Values parts = r.inputs();
  Value squares = scalar(DType::float64, 0);
  for (size_t i = 0; i < parts.size() && parts[i]; ++i) {
    require(i < copies.size() && copies[i] > 0, "copies is ", copies, ", but needs a positive number for each part");
    squares = squares + emit("ai.tenon.SquaredNorm", {parts[i]}) / static_cast<double>(copies[i]);
  }
  return emit("Sqrt", {emit("ai.graphcore.ReplicatedAllReduce", {squares})});
}

}  // namespace

TENON_OPS(pack) {
  group_op(pack, "ai.tenon", "StartBucket")
      .doc("Starts to sum tensors over a group, as one transfer; with `overlap`, later nodes run meanwhile.")
      .role("start_bucket")
      .type("T", reals)
      .input("tensors", "T", param::variadic)
      .output("ticket", DType::int64, param::opaque)
      .attribute("scatter", 0)
      .attribute("overlap", 1)
      .shape([](Infer& c) { c.set(0, {}); })
      .kernel(reals, start_bucket);

  group_op(pack, "ai.tenon", "FinishBucket")
      .doc("Waits for a bucket, and gives each tensor's sum, or with `scatter` this replica's shard of it.")
      .role("finish_bucket")
      .type("T", reals)
      .input("ticket", DType::int64)
      .input("like", "T", param::variadic | param::shape_only)
      .output("sums", "T", param::variadic)
      .attribute("scatter", 0)
      .shape(finish_bucket_shape)
      .kernel(reals, finish_bucket)
      .example(
          "() => (float[3] y) <float[3] x = {1, 2, 3}> { ticket = ai.tenon.StartBucket(x)  "
          "y = ai.tenon.FinishBucket(ticket, x) }");

  pack.op("ai.tenon", "JointNorm", 1)
      .doc("The L2 norm of the parts on all replicas, where `copies` replicas hold each part alike.")
      .role("joint_norm")
      .input("parts", floats, param::variadic | param::optional)
      .output("norm", DType::float64)
      .required<Ints>("copies")
      .expansion(expand_joint_norm)
      .example("[3, 4], [5] <copies = [1, 1]>");
}

}  // namespace tenon
