// The collectives that a model may hold: Graphcore's three, broadcast, send and receive.
#include "plugins/collectives/groups.hpp"

namespace tenon {
namespace {

constexpr TypeSet reducible =
    DType::float32 | DType::float64 | DType::int32 | DType::uint32 | DType::int64 | DType::boolean;
constexpr const char* operator_attribute = "__collectiveOperator";
constexpr int64_t no_peer = -1;

enum class Operator { add, mean, mul, min, max, logical_and, logical_or, square_add, local };
constexpr const char* operator_names[] = {"Add",        "Mean",      "Mul",       "Min",  "Max",
                                          "LogicalAnd", "LogicalOr", "SquareAdd", "Local"};

std::string name_of(Operator op) { return operator_names[static_cast<int>(op)]; }

Operator operator_of(const AttributeReader& node) {
  const auto number = node.attribute<int64_t>(operator_attribute);
  require(number >= 0 && number < std::ssize(operator_names), operator_attribute, " is ", number,
          ", but must be from 0 to ", std::ssize(operator_names) - 1);
  return static_cast<Operator>(number);
}

void check_operator(const Infer& c) {
  const Operator op = operator_of(c);
  const bool is_logical = op == Operator::logical_and || op == Operator::logical_or;
  require(op == Operator::local || is_logical == (c.input(0).dtype() == DType::boolean), "the operator ", name_of(op),
          " takes ", is_logical ? "bool" : "numbers", ", but x has the type ", c.input(0).dtype());
}

Reduction reduction_of(Operator op) {
  if (op == Operator::min || op == Operator::logical_and) return Reduction::min;
  if (op == Operator::max || op == Operator::logical_or) return Reduction::max;
  return op == Operator::mul ? Reduction::product : Reduction::sum;
}

template <class F>
void transform_elements(DType dtype, std::byte* data, int64_t count, F f) {
  dispatch<float, double, int32_t, uint32_t, int64_t>(dtype, [&](auto zero) {
    auto* items = reinterpret_cast<decltype(zero)*>(data);
    std::transform(items, items + count, items, f);
  });
}

void square(DType dtype, std::byte* data, int64_t count) {
  transform_elements(dtype, data, count, [](auto x) {
    using Wrapping = std::conditional_t<std::is_integral_v<decltype(x)>, uint64_t, decltype(x)>;
    return static_cast<decltype(x)>(static_cast<Wrapping>(x) * static_cast<Wrapping>(x));
  });
}

void divide(TensorView y, int divisor) {
  transform_elements(y.dtype(), y.raw(), y.count(), [=](auto x) { return x / static_cast<decltype(x)>(divisor); });
}

/// Fills `bytes` with x's bytes from `offset` on, and with zeros past their end.
void copy_padded(TensorView x, size_t offset, std::byte* to, size_t bytes) {
  const size_t copied = std::min(bytes, x.bytes() - std::min(offset, x.bytes()));
  if (copied > 0 && to != x.raw() + offset) std::memcpy(to, x.raw() + offset, copied);
  std::fill(to + copied, to + bytes, std::byte{0});
}

Run all_reduce_kernel(Prepare& p) {
  const Operator op = operator_of(p);
  const Transfer transfer{"ReplicatedAllReduce", group_of(p), p.input(0).dtype(), p.input(0).count()};
  p.may_overwrite(0, 0);
  return [=](Call& call) {
    const TensorView y = call.output(0);
    copy_padded(call.input(0), 0, y.raw(), y.bytes());
    if (op == Operator::square_add) square(y.dtype(), y.raw(), y.count());
    if (op != Operator::local) all_reduce(transfer, reduction_of(op), y.raw());
    if (op == Operator::mean) divide(y, transfer.group.size);
  };
}

void reduce_scatter_shape(Infer& c) {
  check_operator(c);
  const Dim size = stated_size(c);
  c.set(0, {c.input(0).has_rank() ? (c.input(0).dims().product() + size - 1) / size : Dim()});
}

Run reduce_scatter_kernel(Prepare& p) {
  const Operator op = operator_of(p);
  const Group group = group_of(p);
  const Transfer transfer{"ReplicatedReduceScatter", group, p.input(0).dtype(),
                          ceil_div(p.input(0).count(), group.size)};
  const int64_t part = transfer.count * size_of(transfer.dtype);
  const Scratch<std::byte> scratch = p.scratch<std::byte>(op == Operator::local ? 0 : part * group.size);
  return [=](Call& call) {
    const TensorView x = call.input(0);
    const TensorView y = call.allocate(0, {transfer.count});
    if (op == Operator::local) return copy_padded(x, group.index() * part, y.raw(), part);
    // Every operator reduces the padding of zeros to zero.
    std::byte* parts = scratch(call);
    copy_padded(x, 0, parts, part * group.size);
    if (op == Operator::square_add) square(x.dtype(), parts, x.count());
    reduce_scatter(transfer, reduction_of(op), parts);
    std::copy_n(parts, part, y.raw());
    if (op == Operator::mean) divide(y, group.size);
  };
}

void gather_into(std::byte* parts, TensorView x, const Transfer& transfer) {
  std::copy_n(x.raw(), x.bytes(), parts + transfer.group.index() * x.bytes());
  all_gather(transfer, parts);
}

Run all_gather_kernel(Prepare& p) {
  const Transfer transfer{"ReplicatedAllGather", group_of(p), p.input(0).dtype(), p.input(0).count()};
  return [=](Call& call) {
    gather_into(call.allocate(0, {transfer.count * transfer.group.size}).raw(), call.input(0), transfer);
  };
}

Run join_shards_kernel(Prepare& p) {
  const Transfer transfer{"JoinShards", group_of(p), p.input(0).dtype(), p.input(0).count()};
  const int64_t whole = p.input(1).count();
  require(transfer.count == ceil_div(whole, transfer.group.size), "a shard has ", transfer.count, " elements, but ",
          whole, " over ", transfer.group.size, " replicas make ", ceil_div(whole, transfer.group.size), " each");
  const bool is_padded = transfer.count * transfer.group.size != whole;
  const Scratch<std::byte> scratch =
      p.scratch<std::byte>(is_padded ? transfer.count * transfer.group.size * size_of(transfer.dtype) : 0);
  p.may_overwrite(0, 1);
  return [=](Call& call) {
    const TensorView y = call.output(0);
    gather_into(is_padded ? scratch(call) : y.raw(), call.input(0), transfer);
    if (is_padded) std::copy_n(scratch(call), y.bytes(), y.raw());
  };
}

Run broadcast_kernel(Prepare& p) {
  const Transfer transfer{"Broadcast", group_of(p), p.input(0).dtype(), p.input(0).count()};
  const auto root = p.attribute<int>("root");
  require(root >= 0 && root < transfer.group.size, "root is ", root, ", but the group's indices are 0 to ",
          transfer.group.size - 1);
  p.may_overwrite(0, 0);
  return [=](Call& call) {
    const TensorView y = call.output(0);
    copy_padded(call.input(0), 0, y.raw(), y.bytes());
    broadcast_from(transfer, root, y.raw());
  };
}

int peer_of(const Call& call) {
  const auto rank = call.input(1).scalar<int64_t>();
  require(rank >= no_peer && rank < place().replicas, "the peer is ", rank, ", but must be -1 or a rank below ",
          place().replicas);
  return static_cast<int>(rank);
}

void send_kernel(Call& call) {
  if (peer_of(call) != no_peer) post_to(peer_of(call), Channel::graph, call.input(0).raw(), call.input(0).bytes());
}

void receive_kernel(Call& call) {
  const TensorView y = call.output(0);
  if (peer_of(call) == no_peer) return copy_padded(call.input(0), 0, y.raw(), y.bytes());
  receive_from(peer_of(call), Channel::graph, y.raw(), y.bytes());
}

/// The attributes that give a node's groups.
Attributes groups(const Node& node) { return node.attributes({operator_attribute, "root", "sums_gradients"}); }

/// Emits a reducing op over the groups of `node`.
Value emit_reduction(const char* op_type, const Node& node, Value x, Operator op) {
  Attributes attributes = groups(node);
  attributes.emplace_back(operator_attribute, static_cast<int>(op));
  return emit(text("ai.graphcore.", op_type), {x}, attributes);
}

Operator linear_operator(const Gradient& g) {
  const Operator op = operator_of(g);
  require(op == Operator::add || op == Operator::mean || op == Operator::local, "the operator ", name_of(op),
          " has no gradient; only Add, Mean and Local have one");
  return op;
}

void all_reduce_gradient(Gradient& g) {
  g.set(0, emit_reduction("ReplicatedAllReduce", g, g.output_grad(0), linear_operator(g)));
  g.zero(1);
}

void reduce_scatter_gradient(Gradient& g) {
  Value gradient = g.output_grad(0);
  if (linear_operator(g) == Operator::mean) {
    gradient = gradient / emit_reduction("ReplicatedAllReduce", g, scalar(gradient.dtype(), 1), Operator::add);
  }
  Attributes attributes = groups(g);
  attributes.emplace_back("sums_gradients", linear_operator(g) != Operator::local);
  g.set(0, emit("ai.tenon.JoinShards", {gradient, g.input(0)}, attributes));
  g.zero(1);
}

/// Where it is the gradient of a ReduceScatter, its own gradient is that ReduceScatter again.
void join_shards_gradient(Gradient& g) {
  const Operator op = g.attribute<bool>("sums_gradients") ? Operator::add : Operator::local;
  const Value share = emit_reduction("ReplicatedReduceScatter", g, g.output_grad(0), op);
  g.set(0, reshape(share, shape_of(g.input(0))));
  g.zero(1);
}

/// The gathered tensor counts as one value that the group shares, so its gradients are not summed.
void all_gather_gradient(Gradient& g) {
  const Value share = emit_reduction("ReplicatedReduceScatter", g, g.output_grad(0), Operator::local);
  g.set(0, reshape(share, shape_of(g.input(0))));
  g.zero(1);
}

void broadcast_gradient(Gradient& g) {
  const Value total = emit_reduction("ReplicatedAllReduce", g, g.output_grad(0), Operator::add);
  g.set(0, where(equal(emit("ai.tenon.ReplicaIndex", {}, groups(g)), scalar(DType::int64, g.attribute<int>("root"))),
                 total, 0));
}

Op graphcore_op(const Pack& pack, const char* op_type, TypeSet types) {
  return group_op(pack, "ai.graphcore", op_type)
      .type("T", types)
      .input("x", "T")
      .input("layout", any_type, param::optional | param::shape_only)
      .output("y", "T");
}

Op message_op(const Pack& pack, const char* op_type) {
  return pack.op("ai.tenon", op_type, 1)
      .traits(trait::collective | trait::side_effect)
      .type("T", any_type)
      .input("x", "T")
      .input("peer", integers);
}

}  // namespace

TENON_OPS(pack) {
  graphcore_op(pack, "ReplicatedAllReduce", reducible | halves)
      .doc("Reduces x elementwise over the replicas of a group.")
      .role("all_reduce")
      .attribute(operator_attribute, 0)
      .shape([](Infer& c) {
        check_operator(c);
        stated_size(c);
        like_input(c);
      })
      .gradient(all_reduce_gradient)
      .kernel(reducible, all_reduce_kernel);

  graphcore_op(pack, "ReplicatedReduceScatter", reducible | halves)
      .doc("Reduces x over a group, flattens it, pads it with zeros, and gives each member an equal share.")
      .attribute(operator_attribute, 0)
      .shape(reduce_scatter_shape)
      .gradient(reduce_scatter_gradient)
      .kernel(reducible, reduce_scatter_kernel);

  graphcore_op(pack, "ReplicatedAllGather", any_type)
      .doc("Joins the flattened x of each member of a group, in the order of their ranks.")
      .shape(
          [](Infer& c) { c.set(0, {stated_size(c) * (c.input(0).has_rank() ? c.input(0).dims().product() : Dim())}); })
      .gradient(all_gather_gradient)
      .kernel(any_type, all_gather_kernel);

  group_op(pack, "ai.tenon", "OwnShard")
      .doc("This replica's share of its own x, flattened and padded with zeros.")
      .role("own_shard")
      .type("T", reducible | halves)
      .input("x", "T")
      .output("shard", "T")
      .expansion([](Rule& r) { return emit_reduction("ReplicatedReduceScatter", r, r.input(0), Operator::local); });

  group_op(pack, "ai.tenon", "JoinShards")
      .doc("Joins the shards of a group, without the padding, in the shape and if possible the memory of `whole`.")
      .role("join_shards")
      .type("T", any_type)
      .input("shard", "T")
      .input("whole", "T")
      .output("y", "T")
      .attribute("sums_gradients", 0)
      .shape([](Infer& c) { c.set(0, c.input(1).dims()); })
      .gradient(join_shards_gradient)
      .kernel(any_type, join_shards_kernel);

  group_op(pack, "ai.tenon", "Broadcast")
      .doc("The x of the group's member with the index `root`.")
      .type("T", any_type)
      .input("x", "T")
      .output("y", "T")
      .attribute("root", 0)
      .shape(like_input)
      .gradient(broadcast_gradient)
      .kernel(any_type, broadcast_kernel);

  group_op(pack, "ai.tenon", "ReplicaIndex")
      .doc("This replica's place in its group; without groups, its rank.")
      .type("T", DType::int64)
      .output("index", "T")
      .shape([](Infer& c) { c.set(0, {}); })
      .kernel<int64_t>([](Call& call) { *call.out<int64_t>(0) = group_of(call).index(); });

  message_op(pack, "Send")
      .doc("Sends x to the replica with the rank `peer`, without waiting for it; to none if that is -1.")
      .shape([](Infer&) {})
      .kernel(any_type, send_kernel);

  message_op(pack, "Receive")
      .doc("The next tensor that the replica `peer` sends, in the type and shape of x; x itself if peer is -1.")
      .output("y", "T")
      .shape(like_input)
      .kernel(any_type, receive_kernel);
}

}  // namespace tenon
