#include "core/run/program.hpp"

#include <list>

#include "core/packs/schema.hpp"
#include "core/run/plan.hpp"
#include "core/tensor/device.hpp"
#include "core/tensor/memory.hpp"
#include "tenon/support/text.hpp"

namespace tenon {

class Program::Executor {
 public:
  std::vector<Tensor> run(const Program& program, std::span<const Tensor* const> feeds, uint64_t key) {
    const auto found = std::find_if(plans_.begin(), plans_.end(), [&](const Plan& plan) { return plan.fits(feeds); });
    if (found != plans_.end()) {
      plans_.splice(plans_.begin(), plans_, found);
    } else {
      plans_.emplace_front(program, feeds);
      if (plans_.size() > most_plans) plans_.pop_back();
    }
    Plan& plan = plans_.front();
    reserve(arenas_.host, plan.host_bytes(), nullptr);
    if (program.device() != nullptr) reserve(arenas_.device, plan.device_bytes(), program.device());
    return plan.run(feeds, key, arenas_);
  }

 private:
  static constexpr size_t most_plans = 32;  // bounds the memory of a service that sees ever new shapes

  void reserve(Tensor& arena, size_t bytes, Device* device) {
    if (arena.count() >= static_cast<int64_t>(bytes)) return;
    const bool grows = arena.count() > 0;
    arena = Tensor::of_type(DType::uint8, {static_cast<int64_t>(bytes)});
    if (grows) release_spare_memory();
    arena.set_device(device);
    arena = within([] { return "the memory for the graph's values"; }, [&] { return arena.allocated(); });
    ++arenas_.generation;
  }

  Arenas arenas_;
  std::list<Plan> plans_;  // the last used first
};

Program::Program(std::shared_ptr<const ir::Graph> graph, std::shared_ptr<const Registry> registry,
                 std::shared_ptr<Device> stream)
    : device_(std::move(stream)), graph_(std::move(graph)), registry_(std::move(registry)) {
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
    Instruction& instruction = instructions.emplace_back(Instruction{node, {}, {}, &runtime});
    std::transform(node->inputs.begin(), node->inputs.end(), std::back_inserter(instruction.inputs), number);
    std::transform(node->outputs.begin(), node->outputs.end(), std::back_inserter(instruction.outputs), number);
    runtime.kernel = node->device_kernel != nullptr ? node->device_kernel : find_kernel(*node, "cpu");
    if (node->device_kernel != nullptr) runtime.device = device_.get();
    if (runtime.kernel == nullptr)
      fail(describe(*node), ": no pack has a kernel for the type ", kernel_type(*node),
           node->op->has_kernel("cpu", kernel_type(*node)) ? " and these attributes" : "");
    std::unordered_map<const ir::Value*, size_t> position;
    for (size_t i = node->input_count; i < node->inputs.size(); ++i) position.emplace(node->inputs[i], i);
    for (const ir::Attribute& attribute : node->attributes) {
      if (!attribute.body.graph) continue;
      NodeRuntime::Body& body = runtime.bodies[attribute.name];
      body.program = std::make_shared<Program>(attribute.body.graph, registry_, device_);
      for (ir::Value* outer : attribute.body.captured) body.captures.push_back(position.at(ir::current(outer)));
    }
  }
  for (const ir::Output& output : graph_->outputs) outputs.push_back(number(output.value));
  for (const ir::Update& update : graph_->updates) updates.emplace_back(number(update.variable), number(update.value));
}

Program::~Program() = default;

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
