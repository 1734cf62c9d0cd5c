#include "core/run/program.hpp"

#include <list>

#include <array>
#include <utility>
#include "core/packs/schema.hpp"
#include "core/run/plan.hpp"
#include "core/support/hash.hpp"
#include "core/tensor/device.hpp"
#include "core/tensor/memory.hpp"
#include "tenon/support/text.hpp"

namespace tenon {

class Program::Executor {
 public:
  std::vector<Tensor> run(const Program& program, std::span<const Tensor* const> feeds, uint64_t key) {
    Plan& plan = plan_for(program, feeds);
    if (program.limit() != nullptr) return run_within(*program.limit(), program, plan, feeds, key);
    reserve_arenas(arenas_, plan, program.device());
    return plan.run(feeds, key, arenas_);
  }

 private:
  static constexpr size_t most_plans = 32;  // bounds the memory of a service that sees many shapes

  struct Cached {
    explicit Cached(const Program& program) : plan(program) {}

    Plan plan;
    uint64_t shapes = 0;  ///< a hash
    bool is_kept = false;
  };

  static uint64_t hash_of(std::span<const Tensor* const> feeds) {
    uint64_t hash = 0;
    for (const Tensor* feed : feeds) {
      for (const int64_t size : feed->shape()) hash = mix(hash, size);
    }
    return hash;
  }

  /// Shapes that come back after others get a plan of their own. All the rest, as a decoder's ever new lengths, share
  /// one, which is fitted to each in turn.
  Plan& plan_for(const Program& program, std::span<const Tensor* const> feeds) {
    auto found = std::ranges::find_if(plans_, [&](const Cached& cached) { return cached.plan.fits(feeds); });
    if (found == plans_.end()) {
      const uint64_t shapes = hash_of(feeds);
      const bool came_back = std::ranges::find(given_up_, shapes) != given_up_.end();
      found = came_back ? plans_.end() : std::ranges::find(plans_, false, &Cached::is_kept);
      if (found == plans_.end()) {
        if (plans_.size() < most_plans) plans_.emplace_back(program);
        found = std::prev(plans_.end());
      }
      given_up_[fits_++ % most_plans] = std::exchange(found->shapes, shapes);
      found->is_kept = came_back;
      found->plan.fit(feeds);
    } else if (found != plans_.begin()) {
      found->is_kept = true;
    }
    plans_.splice(plans_.begin(), plans_, found);
    return found->plan;
  }

  static std::vector<Tensor> run_within(MemoryLimit& limit, const Program& program, Plan& plan,
                                        std::span<const Tensor* const> feeds, uint64_t key) {
    require(limit.process == getpid(), "a session with a memory_limit shares its files with the process that made ",
            "it, so it cannot run after a fork; make a new one");
    const std::lock_guard turn(limit.turn);
    reserve_arenas(limit.arenas, plan, program.device());
    // Results, and values whose sizes depend on the data, have no place in the plan. The large ones go outside too.
    constexpr size_t large_share = 64;
    const MappingScope scope(limit.is_on_cpu ? limit.bytes / large_share : MappingScope::never);
    reserve(limit.arenas, limit.arenas.parked, plan.parked_bytes(), nullptr);
    return plan.run(feeds, key, limit.arenas);
  }

  static void reserve_arenas(Arenas& arenas, const Plan& plan, Device* device) {
    reserve(arenas, arenas.host, plan.host_bytes(), nullptr);
    if (device != nullptr) reserve(arenas, arenas.device, plan.device_bytes(), device);
  }

  static void reserve(Arenas& arenas, Tensor& arena, size_t bytes, Device* device) {
    if (arena.count() >= static_cast<int64_t>(bytes)) return;
    const bool grows = arena.count() > 0;
    arena = Tensor::of_type(DType::uint8, {0});
    ++arenas.generation;
    if (grows) release_spare_memory();
    Tensor type = Tensor::of_type(DType::uint8, {static_cast<int64_t>(bytes)});
    type.set_device(device);
    arena = within([] { return "the memory for the graph's values"; }, [&] { return type.allocated(); });
  }

  Arenas arenas_;
  std::list<Cached> plans_;                         // the last used first
  std::array<uint64_t, most_plans> given_up_ = {};  // the latest shapes whose plan was fitted to others
  size_t fits_ = 0;
};

Program::Program(std::shared_ptr<const ir::Graph> graph, std::shared_ptr<const Registry> registry,
                 std::shared_ptr<Device> stream, std::shared_ptr<MemoryLimit> limit)
    : device_(std::move(stream)), limit_(std::move(limit)), graph_(std::move(graph)), registry_(std::move(registry)) {
  std::unordered_map<const ir::Value*, int> numbers = {{nullptr, -1}};
  const auto number = [&](const ir::Value* value) {
    const auto [slot, is_new] = numbers.emplace(value, static_cast<int>(values.size()));
    if (is_new) values.push_back(value);
    return slot->second;
  };
  std::for_each(graph_->inputs.begin(), graph_->inputs.end(), number);
  std::for_each(graph_->captures.begin(), graph_->captures.end(), number);
  feed_count = values.size();

  for (const ir::Node* node : graph_->nodes) {
    NodeRuntime& runtime = runtimes_.emplace_back();
    prepare_runtime(*node, runtime);
    Instruction& instruction = instructions.emplace_back(Instruction{node, &runtime});
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      instruction.inputs.push_back(number(node->inputs[i]));
      if (node->reads(i)) instruction.reads.push_back(instruction.inputs[i]);
    }
    for (int i = 0; i < std::ssize(node->outputs); ++i) {
      instruction.outputs.push_back(number(node->outputs[i]));
      const Parameter& output = node->op->output(i);
      if (output.has(TENON_PARAM_OPTIONAL) && !output.has(TENON_PARAM_VARIADIC))
        instruction.optional_outputs.push_back(i);
    }
    instruction.has_effect = node->has(TENON_OP_SIDE_EFFECT);
    instruction.may_fold =
        !node->only_checks && !node->has(ir::impure) && runtime.bodies.empty() && runtime.device == nullptr;
  }
  for (const ir::Output& output : graph_->outputs) outputs.push_back(number(output.value));
  for (const ir::Update& update : graph_->updates) updates.emplace_back(number(update.variable), number(update.value));
  users.resize(values.size());
  for (int i = 0; i < std::ssize(instructions); ++i) {
    for (const int v : instructions[i].inputs) {
      if (v >= 0) users[v].push_back(i);
    }
  }
}

Program::~Program() = default;

void Program::prepare_runtime(const ir::Node& node, NodeRuntime& runtime) const {
  runtime.kernel = node.device_kernel != nullptr ? node.device_kernel : find_kernel(node, "cpu");
  if (node.device_kernel != nullptr) runtime.device = device_.get();
  if (runtime.kernel == nullptr) {
    fail(describe(node), ": no pack has a kernel for the type ", kernel_type(node),
         node.op->has_kernel("cpu", kernel_type(node)) ? " and these attributes" : "");
  }
  std::unordered_map<const ir::Value*, size_t> position;
  for (size_t i = node.input_count; i < node.inputs.size(); ++i) position.emplace(node.inputs[i], i);
  for (const ir::Attribute& attribute : node.attributes) {
    if (!attribute.body.graph) continue;
    NodeRuntime::Body& body = runtime.bodies[attribute.name];
    body.program = std::make_shared<Program>(attribute.body.graph, registry_, device_);
    for (ir::Value* outer : attribute.body.captured) body.captures.push_back(position.at(ir::current(outer)));
  }
}

std::vector<Tensor> Program::run(std::span<const Tensor* const> feeds, uint64_t key) const {
  require(feeds.size() == feed_count, "the graph takes ", feed_count, " inputs, but was given ", feeds.size());
  const auto turn = device_ ? device_->take_turn() : std::unique_lock<std::recursive_mutex>();
  std::unique_ptr<Executor> executor;
  {
    const std::lock_guard lock(mutex_);
    if (!idle_.empty()) {
      executor = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (!executor) executor = std::make_unique<Executor>();
  // An executor whose run fails is dropped, with whatever the run left half done.
  std::vector<Tensor> results = executor->run(*this, feeds, key);
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(executor));
  return results;
}

}  // namespace tenon
