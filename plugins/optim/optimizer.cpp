#include "plugins/optim/optimizer.hpp"

#include <cctype>
#include <cstring>

namespace tenon {
namespace {

constexpr int64_t grain = 8192;  // elements that are worth a thread

void infer_update(Infer& c) {
  const Dims dims = c.input(weight_input).dims();
  for (const int i : {rate_input, step_input, scale_input}) c.expect(i, "a setting", {});
  if (c.input(rows_input)) {
    c.expect(gradient_input, "gradient", {c.dims(rows_input, "rows", 1)[0], dims.product(1)});
  } else {
    c.expect(gradient_input, "gradient", dims);
  }
  c.set(0, dims);
  for (int slot = 0; slot < max_slots; ++slot) {
    require(!c.input(first_slot_input + slot) || c.output(1 + slot), "state ", slot, " has no output");
    c.expect(first_slot_input + slot, "the state", dims);
    c.set(1 + slot, c.input(first_slot_input + slot) ? dims : Dims{0});
  }
}

}  // namespace

Op optimizer_signature(Op op) {
  return op.state("weight", "T", 0)
      .input("gradient", "T")
      .input("rate", DType::float64)
      .input("step", DType::int64)
      .input("scale", DType::float64)
      .output("new_weight", "T")
      .type("T", reals);
}

Op define_optimizer(const Pack& pack, const std::string& name, const char* doc, double default_rate, Op (*settings)(Op),
                    Values (*slots)(const Rule&)) {
  const std::string update = name + "Update";
  std::string role = "optimizer:" + name;
  for (char& letter : role) letter = static_cast<char>(std::tolower(letter));
  settings(optimizer_signature(pack.op("ai.tenon", name.c_str(), 1)))
      .doc(doc)
      .role(role.c_str())
      .role(("sharded_" + role).c_str())
      .attribute("lr", default_rate)
      .expansion([update, slots](Rule& r) {
        non_negative(r, "weight_decay");
        if (r.has_attribute("eps")) non_negative(r, "eps");
        const Values state = slots(r);
        Values inputs = r.inputs();
        inputs.emplace_back();  // no rows
        return emit(1 + static_cast<int>(state.size()), "ai.tenon." + update, inputs.append(state),
                    r.attributes({"lr"}));
      });

  const Op op =
      settings(optimizer_signature(pack.op("ai.tenon", update.c_str(), 1)))
          .doc(("One step of " + name + ", on all of the weight, or on the distinct rows that are listed.").c_str())
          .input("rows", DType::int64, param::optional)
          .shape(infer_update);
  for (int slot = 0; slot < max_slots; ++slot) {
    op.state(text("state_", slot).c_str(), "T", 1 + slot, param::optional)
        .output(text("new_state_", slot).c_str(), "T", param::optional);
  }
  return op;
}

double non_negative(const AttributeReader& node, const char* name) {
  const auto value = node.attribute<double>(name);
  require(value >= 0, name, " is ", value, ", but must not be negative");
  return value;
}

Values moments(const Rule& r) {
  const auto betas = r.attribute<Floats>("betas");
  require(
      betas.size() == 2 && std::all_of(betas.begin(), betas.end(), [](double beta) { return beta >= 0 && beta < 1; }),
      "betas is ", betas, ", but must be two numbers, each at least 0 and below 1");
  return {variable("exp_avg", r.input(0)), variable("exp_avg_sq", r.input(0))};
}

void prepare_update(const Prepare& p) {
  p.may_overwrite(0, weight_input);
  for (int slot = 0; slot < max_slots; ++slot) p.may_overwrite(1 + slot, first_slot_input + slot);
}

template <class T>
void update_elements(const Call& call, const std::function<void(const Elements<T>&)>& update) {
  const auto in_place = [&](int output, int input) -> T* {
    if (!call.input(input)) return nullptr;
    T* data = call.out<T>(output);
    require(data != nullptr, "nothing reads the new state ", output - 1);
    if (data != call.in<T>(input)) std::memcpy(data, call.in<T>(input), call.input(input).bytes());
    return data;
  };
  Elements<T> all{in_place(0, weight_input), call.in<T>(gradient_input)};
  for (int slot = 0; slot < max_slots; ++slot) all.slots[slot] = in_place(1 + slot, first_slot_input + slot);
  const auto update_run = [&](int64_t at, int64_t gradient_at, int64_t count) {
    Elements<T> run{all.weight + at, all.gradient + gradient_at, {}, count};
    for (int slot = 0; slot < max_slots; ++slot) run.slots[slot] = all.slots[slot] ? all.slots[slot] + at : nullptr;
    update(run);
  };

  const auto* rows = call.in<int64_t>(rows_input);
  if (rows == nullptr) {
    // Whole cache lines, so that the split changes neither what is vectorized nor who writes a line.
    constexpr int64_t line = 16;
    const int64_t count = call.input(weight_input).count();
    return parallel_for(ceil_div(count, line), grain / line, [&](int64_t begin, int64_t end) {
      update_run(begin * line, begin * line, std::min(end * line, count) - begin * line);
    });
  }
  const int64_t width = call.input(gradient_input).size(1);
  const int64_t height = call.input(weight_input).size(0);
  parallel_for(call.input(rows_input).count(), ceil_div(grain, width), [&](int64_t begin, int64_t end) {
    constexpr int64_t lookahead = 8;  // rows of a large table miss the cache
    for (int64_t i = begin; i < end; ++i) {
      if (i + lookahead < end && rows[i + lookahead] >= 0 && rows[i + lookahead] < height) {
        for (const T* table : {all.weight, all.slots[0]}) {
          for (int64_t j = 0; table != nullptr && j < width; j += 64 / sizeof(T)) {
            __builtin_prefetch(table + rows[i + lookahead] * width + j, 1);
          }
        }
      }
      require(rows[i] < height, "row ", rows[i], " is out of range for ", height, " rows");
      if (rows[i] >= 0) update_run(rows[i] * width, i * width, width);
    }
  });
}

template void update_elements(const Call&, const std::function<void(const Elements<float>&)>&);
template void update_elements(const Call&, const std::function<void(const Elements<double>&)>&);

}  // namespace tenon
