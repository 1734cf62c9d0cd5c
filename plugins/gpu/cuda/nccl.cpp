// Summing gradients and joining shards from GPU to GPU, by NCCL. Where a group of replicas cannot use it, their nodes
// stay those of the collectives pack, which go through the host.
#include <nccl.h>

#include <mutex>
#include <set>

#include "plugins/gpu/cuda/compiler.hpp"
#include "plugins/gpu/cuda/device.hpp"
#include "plugins/gpu/launch.hpp"
#include "tenon/communicator.h"

namespace tenon::gpu {
namespace {

constexpr const char* grouping_attribute = "__collectiveReplicaGrouping";  // [replicas, stride, size]
constexpr int local_operator = 8;                                          // of __collectiveOperator: no reduction
/// Whether NCCL runs a node. The members of its group agree on that once.
constexpr const char* nccl_annotation = "__nccl";

const Library& nccl() {
  static const Library library = toolkit_library("NCCL", "nccl", {to_text(NCCL_MAJOR)});
  return library;
}

void check(ncclResult_t status, const char* function) {
  if (status != ncclSuccess) fail(function, " failed: ", TENON_IMPORT(nccl, ncclGetErrorString)(status));
}

#define NCCL(function, ...) check(TENON_IMPORT(nccl, function)(__VA_ARGS__), #function)

/// This replica's group, as the host's communicator reaches it.
struct Members {
  /// Nothing for a node whose group the collectives pack must make out, or refuse.
  static std::optional<Members> of(const Rule& r) {
    const auto* host = r.service<TenonCommunicator>(TENON_COMMUNICATOR);
    if (host == nullptr || !TENON_HAS(TenonCommunicator, host, gather) || host->gather == nullptr) return std::nullopt;
    const Ints grouping = r.attribute_or(grouping_attribute, Ints());
    if (grouping.size() != 3 || grouping[1] < 1 || grouping[2] < 2) return std::nullopt;
    int32_t rank = 0;
    int32_t replicas = 0;
    int32_t neighbours = 0;
    if (const char* error = host->join(&rank, &replicas, &neighbours)) fail(error);
    if (grouping[0] != replicas) return std::nullopt;
    return Members{host, narrow(grouping[1]), narrow(grouping[2]), narrow(rank / grouping[1] % grouping[2])};
  }

  template <class T>
  std::vector<T> gather(const std::string& purpose, const T& own) const {
    std::vector<T> all(size, own);
    if (const char* error = host->gather(purpose.c_str(), stride, size, all.data(), sizeof own)) fail(error);
    return all;
  }

  const TenonCommunicator* host;
  int stride;
  int size;
  int index;
};

/// NCCL's communicator for a group. It lasts as long as the process, since to end it may wait for the other members.
struct Ring {
  Members members;
  ncclComm_t handle = nullptr;  ///< null if NCCL could not connect them
};

class Rings {
 public:
  /// Every member calls this, and gets the same answer.
  bool connect(const Members& members, bool is_wanted) {
    const std::scoped_lock lock(mutex_);
    const std::pair key(members.stride, members.size);
    const std::optional<OpenGpu> gpu = is_wanted ? only_open_gpu() : std::nullopt;
    // NCCL refuses members that share a GPU.
    std::set<std::string> gpus;
    for (const Offer& offer :
         members.gather("the choice of NCCL", Offer{gpu.has_value(), gpu.value_or(OpenGpu{}).uuid})) {
      if (offer.is_ready) gpus.emplace(offer.uuid.bytes, sizeof offer.uuid.bytes);
    }
    if (!gpu || std::ssize(gpus) < members.size) return false;
    if (!rings_.contains(key)) rings_.emplace(key, Ring{members, open(members, gpu->context)});
    return rings_.at(key).handle != nullptr;
  }

  Ring of(const AttributeReader& node) {
    const std::scoped_lock lock(mutex_);
    const Ints grouping = node.attribute_or(grouping_attribute, Ints());
    const auto found = grouping.size() == 3 ? rings_.find({grouping[1], grouping[2]}) : rings_.end();
    require(found != rings_.end() && found->second.handle != nullptr, "NCCL has not connected its group");
    return found->second;
  }

 private:
  struct Offer {
    bool is_ready;
    CUuuid uuid;
  };

  /// Whether `step` succeeds in every member.
  static bool all_succeed(const Members& members, const std::function<void()>& step) {
    char succeeded = 1;
    try {
      step();
    } catch (const Error& error) {
      log_warning(text(error.what(), "; gradients are summed through the host"));
      succeeded = 0;
    }
    const std::vector<char> all = members.gather("the start of NCCL", succeeded);
    return std::count(all.begin(), all.end(), 0) == 0;
  }

  static ncclComm_t open(const Members& members, CUcontext context) {
    const Entered entered(context);
    ncclUniqueId id{};
    const auto start = [&] {
      nccl();
      if (members.index == 0) NCCL(ncclGetUniqueId, &id);
    };
    if (!all_succeed(members, start)) return nullptr;
    id = members.gather("the exchange of NCCL's address", id)[0];
    ncclComm_t made = nullptr;
    return all_succeed(members, [&] { NCCL(ncclCommInitRank, &made, members.size, id, members.index); }) ? made
                                                                                                         : nullptr;
  }

  std::mutex mutex_;
  std::map<std::pair<int64_t, int64_t>, Ring> rings_;  // by stride and size
} rings;

// ---- Rewrites

/// The elements of x, as `rows` rows that end in zeros.
Value as_rows(Value x, int64_t count, int64_t rows) {
  const int64_t width = ceil_div(count, rows);
  const Value flat = reshape(x, ints({count}));
  const Value padded = rows * width == count ? flat : emit("Pad", {flat, ints({0, rows * width - count})});
  return reshape(padded, ints({rows, width}));
}

bool has_fixed_reals(Value x) { return x.has_shape() && reals.contains(x.dtype()); }

Attributes by_nccl(const Rule& r) {
  return {{grouping_attribute, r.attribute<Ints>(grouping_attribute)}, {nccl_annotation, 1}};
}

/// The bucket becomes one tensor on the GPU, with a row for each member if the sums are scattered.
Values sum_bucket(Rule& r) {
  const Node start = r.input(0).producer("ai.tenon.StartBucket");
  const Values inputs = r.inputs();
  const Values likes(inputs.begin() + 1, inputs.end());
  if (r.has_attribute(nccl_annotation) || !start || start.input_count() != std::ssize(likes)) return {};
  const std::optional<Members> members = Members::of(r);
  if (!members || !std::all_of(likes.begin(), likes.end(), has_fixed_reals)) return {};
  if (!rings.connect(*members, r.option<bool>("nccl"))) return annotated(r, {nccl_annotation, 0});

  const bool scatters = r.attribute<bool>("scatter");
  const int64_t rows = scatters ? members->size : 1;
  Values parts;
  for (int i = 0; i < start.input_count(); ++i) parts.push_back(as_rows(start.input(i), likes[i].count(), rows));
  const Value bucket = reshape(concat(parts, 1), ints({-1}));
  const Value total = emit(scatters ? "ai.graphcore.ReplicatedReduceScatter" : "ai.graphcore.ReplicatedAllReduce",
                           {bucket}, by_nccl(r));
  Values sums;
  int64_t first = 0;
  for (const Value like : likes) {
    const int64_t last = first + ceil_div(like.count(), rows);
    const Value sum = slice(total, 0, std::exchange(first, last), last);
    sums.push_back(scatters ? sum : reshape(sum, shape_of(like)));
  }
  return sums;
}

Values join_by_nccl(Rule& r) {
  const std::optional<Members> members = Members::of(r);
  if (r.has_attribute(nccl_annotation) || !members || !has_fixed_reals(r.input(1))) return {};
  return annotated(r, {nccl_annotation, rings.connect(*members, r.option<bool>("nccl"))});
}

/// A replica's shard of its own weight needs no transfer.
Values slice_own_shard(Rule& r) {
  if (r.attribute<int>("__collectiveOperator") != local_operator || !has_fixed_reals(r.input(0))) return {};
  const std::optional<Members> members = Members::of(r);
  if (!members) return {};
  const Value rows = as_rows(r.input(0), r.input(0).count(), members->size);
  return squeeze(slice(rows, 0, members->index, members->index + 1), {0});
}

// ---- Kernels

/// One of NCCL's calls, of `count` elements for each member.
class Transfer {
 public:
  Transfer(const Prepare& p, const char* purpose, int64_t count)
      : ring(rings.of(p)),
        type(p.input(0).dtype() == DType::float64 ? ncclFloat64 : ncclFloat32),
        purpose_(text(purpose, " of ", p.input(0).dtype(), "[", count, "] by NCCL")) {}

  /// A GPU would wait for ever for a member that has failed. So the members first meet on the host, which notices.
  Entered start(const Call& call) const {
    ring.members.gather(purpose_, char{});
    return static_cast<CudaStream*>(call.stream())->enter();
  }

  Ring ring;
  ncclDataType_t type;

 private:
  std::string purpose_;
};

void* elements(Array x) { return address(x.pointer); }

Run prepare_all_reduce(Prepare& p) {
  p.may_overwrite(0, 0);
  return [t = Transfer(p, "the sum", p.input(0).count())](Call& call) {
    const TensorView y = call.output(0);
    NCCL(ncclAllReduce, elements(call.input(0)), elements(y), y.count(), t.type, ncclSum, t.ring.handle, t.start(call));
  };
}

Run prepare_reduce_scatter(Prepare& p) {
  const Transfer t(p, "the scattered sum", p.output(0).count());
  require(p.output(0).count() * t.ring.members.size == p.input(0).count(), "NCCL needs parts of one size");
  return [t](Call& call) {
    const TensorView y = call.output(0);
    NCCL(ncclReduceScatter, elements(call.input(0)), elements(y), y.count(), t.type, ncclSum, t.ring.handle,
         t.start(call));
  };
}

Run prepare_join_shards(Prepare& p) {
  const int64_t count = p.input(0).count();
  const int64_t whole = p.output(0).count();
  const Transfer t(p, "the joining", count);
  const int members = t.ring.members.size;
  require(count == ceil_div(whole, members), "a shard has ", count, " elements, but ", whole, " over ", members,
          " replicas make ", ceil_div(whole, members), " each");
  const Workspace padded(p, p.input(0).dtype(), count * members != whole ? count * members : 0);
  p.may_overwrite(0, 1);
  return [=](Call& call) {
    const TensorView y = call.output(0);
    const Array joined = padded(call) ? padded(call) : Array(y);
    NCCL(ncclAllGather, elements(call.input(0)), elements(joined), count, t.type, t.ring.handle, t.start(call));
    as_stream(call.stream()).copy(joined.pointer, y.device_pointer(), y.bytes());
  };
}

bool is_for_nccl(const Node& node) {
  return node.attribute_or(nccl_annotation, false) && node.attribute_or("__collectiveOperator", 0) == 0;
}

}  // namespace

TENON_OPS(pack) {
  pack.option({"nccl", true});
  pack.rewrite("sum by NCCL", "ai.tenon.FinishBucket", Stage::fuse, sum_bucket);
  pack.rewrite("shards by NCCL", "ai.tenon.JoinShards", Stage::fuse, join_by_nccl);
  pack.rewrite("own shard", "ai.graphcore.ReplicatedReduceScatter", Stage::fuse, slice_own_shard);
  add_kernel(pack, "ai.graphcore.ReplicatedAllReduce", reals, prepare_all_reduce, {}, is_for_nccl);
  add_kernel(pack, "ai.graphcore.ReplicatedReduceScatter", reals, prepare_reduce_scatter, {}, is_for_nccl);
  add_kernel(pack, "ai.tenon.JoinShards", reals, prepare_join_shards, {}, is_for_nccl);
}

}  // namespace tenon::gpu
