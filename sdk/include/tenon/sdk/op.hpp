// Registering an op: its schema, its rules and its kernels.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "tenon/sdk/kernel.hpp"
#include "tenon/sdk/rule.hpp"

namespace tenon {

/// Traits of inputs, outputs and attributes; abi.h says what each means.
namespace param {
enum : uint32_t {
  optional = TENON_PARAM_OPTIONAL,
  variadic = TENON_PARAM_VARIADIC,
  sequence = TENON_PARAM_SEQUENCE,
  any_kind = TENON_PARAM_ANY_KIND,
  setting = TENON_PARAM_SETTING,
  scalar_setting = TENON_PARAM_SCALAR_SETTING,
  broadcasts = TENON_PARAM_BROADCAST,
  shape_only = TENON_PARAM_SHAPE_ONLY,
  moved = TENON_PARAM_MOVED,
  training_only = TENON_PARAM_TRAINING_ONLY,
  required = TENON_PARAM_REQUIRED,
  opaque = TENON_PARAM_OPAQUE,
};
}  // namespace param

/// Traits of ops.
namespace trait {
enum : uint32_t {
  random = TENON_OP_RANDOM,
  side_effect = TENON_OP_SIDE_EFFECT,
  collective = TENON_OP_COLLECTIVE,
  identity = TENON_OP_IDENTITY,
  widens_ints = TENON_OP_WIDENS_INTS,
  safe_in_bf16 = TENON_OP_SAFE_IN_BF16,
  surrogate_gradient = TENON_OP_SURROGATE_GRADIENT,
};
}  // namespace trait

/// A type variable such as "T", or the element types themselves.
struct Constraint {
  Constraint(const char* name) : variable(name) {}
  Constraint(TypeSet allowed) : types(allowed) {}
  Constraint(DType only) : types(only) {}

  const char* variable = nullptr;
  TypeSet types;
};

/// Where a kernel runs.
struct Target {
  Target(const char* name = "cpu", std::initializer_list<int> on_host = {}, bool (*test)(const Node&) = nullptr)
      : device(name), accepts(test) {
    for (const int input : on_host) host_inputs |= uint64_t{1} << input;
  }

  const char* device;
  uint64_t host_inputs = 0;      ///< that a device kernel reads on the host: shapes, axes and the like
  bool (*accepts)(const Node&);  ///< whether the kernel can run a node; if not, the next one is asked
};

/// For a kernel that takes only some nodes, by their attributes and what is known of their inputs before the run.
inline Target only_if(bool (*accepts)(const Node&), const char* device = "cpu") { return {device, {}, accepts}; }

using Replacement = std::function<Values(Rule&)>;

namespace detail {

/// Keeps a callback for as long as the pack is loaded.
template <class F>
[[gnu::noinline]] void* keep(F callback) {
  static auto* const kept = new std::vector<std::unique_ptr<F>>;  // outlives sessions that end at exit
  return kept->emplace_back(std::make_unique<F>(std::move(callback))).get();
}

inline TenonStatus call_replacement(void* user, TenonRuleCall* call) {
  return guarded([&] {
    const EditorScope scope(call->editor);
    Rule rule(call);
    const Values results = (*static_cast<Replacement*>(user))(rule);
    const int count = std::min(rule.output_count(), static_cast<int>(results.size()));
    for (int i = 0; i < count; ++i) call->results[i] = results[i].handle();
  });
}

inline TenonStatus call_run(void* user, TenonCall* raw) {
  return guarded([&] {
    Call call(raw);
    (*static_cast<Run*>(user))(call);
  });
}

template <class F>
TenonStatus call_prepare(const F& prepare, TenonCall* raw, TenonPrepared* prepared) {
  return guarded([&] {
    Prepare p(raw, prepared);
    Run run = prepare(p);
    if (!run) return;
    prepared->state = new Run(std::move(run));
    prepared->run = call_run;
    prepared->release = [](void* state) { delete static_cast<Run*>(state); };
  });
}

}  // namespace detail

/// Describes one op, call by call.
class Op {
 public:
  explicit Op(TenonOp* handle) : op_(handle) {}

  Op doc(const char* text) const { return with(detail::host->set_doc, text); }
  /// Operands with which `tenon pack check` tests the op; see docs/writing-a-pack.md.
  Op example(const char* operands) const { return with(detail::host->add_example, operands); }
  Op traits(uint32_t flags) const { return with(detail::host->add_traits, flags); }
  /// See docs/abi.md for the roles and their signatures.
  Op role(const char* name) const { return with(detail::host->add_role, name); }

  /// The first type variable picks the kernel.
  Op type(const char* variable, TypeSet types) const {
    return with(detail::host->add_type_variable, variable, types.mask);
  }
  Op input(const char* name, Constraint type, uint32_t flags = 0) const {
    return parameter(detail::host->add_input, name, type, flags);
  }
  /// An input whose initializer gets the content of that output after each training batch, or after each run if the
  /// op has a side effect.
  Op state(const char* name, Constraint type, int replaced_by, uint32_t flags = 0) const {
    return parameter(detail::host->add_input, name, type, flags | TENON_PARAM_STATE, replaced_by);
  }
  Op output(const char* name, Constraint type, uint32_t flags = 0) const {
    return parameter(detail::host->add_output, name, type, flags);
  }

  /// An attribute with a default, which gives it its type.
  template <class T>
  [[gnu::noinline]] Op attribute(const char* name, T fallback, uint32_t flags = 0) const {
    const Attribute value(name, fallback);
    const TenonAttribute described = value.abi();
    return with(detail::host->add_attribute, &described, flags, nullptr);
  }
  /// Attributes without a default.
  template <class T>
  Op optional(const char* name) const {
    return undefaulted(name, detail::attribute_type<T>(), 0);
  }
  template <class T>
  Op required(const char* name) const {
    return undefaulted(name, detail::attribute_type<T>(), param::required);
  }
  /// An annotation, named `__...`, that changes no result. The Builder allows some only on the ops that declare them.
  template <class T>
  Op hint(const char* name) const {
    return undefaulted(name, detail::attribute_type<T>(), TENON_PARAM_HINT);
  }
  /// A string that is one of these; the first is the default.
  [[gnu::noinline]] Op choice(const char* name, std::initializer_list<const char*> choices) const {
    const Attribute first(name, *choices.begin());
    const Attribute all(name, Strings(choices.begin(), choices.end()));
    const TenonAttribute described[] = {first.abi(), all.abi()};
    return with(detail::host->add_attribute, &described[0], 0U, &described[1]);
  }

  /// Every op with a kernel has a shape rule.
  [[gnu::noinline]] Op shape(std::function<void(Infer&)> rule) const {
    const auto call = [](void* user, TenonCall* raw) {
      return detail::guarded([&] {
        Infer infer(raw);
        (*static_cast<decltype(rule)*>(user))(infer);
      });
    };
    return with(detail::host->set_shape_rule, +call, detail::keep(std::move(rule)));
  }

  [[gnu::noinline]] Op gradient(std::function<void(Gradient&)> rule) const {
    const auto call = [](void* user, TenonRuleCall* raw) {
      return detail::guarded([&] {
        const detail::EditorScope scope(raw->editor);
        Gradient gradient(raw);
        (*static_cast<decltype(rule)*>(user))(gradient);
      });
    };
    return with(detail::host->set_rule, TENON_RULE_GRADIENT, +call, detail::keep(std::move(rule)));
  }

  /// The op in terms of others, which gives it shapes, a gradient and every device. The host uses it wherever the op
  /// lacks a kernel or a gradient rule. An old version of an op expands into the newest.
  Op expansion(Replacement rule) const { return replacement(TENON_RULE_EXPANSION, std::move(rule)); }

  /// Tried on each node before its shape rule, with or without optimization: a Cast to the same type, an If on a
  /// constant. It looks only at the node's own attributes and inputs, not at their producers.
  Op simplify(Replacement rule) const { return replacement(TENON_RULE_SIMPLIFY, std::move(rule)); }

  /// A kernel for these types. With one for float, the host runs float16 and bfloat16 between casts.
  [[gnu::noinline]] Op kernel(TypeSet types, std::function<Run(Prepare&)> prepare, const Target& target = {}) const {
    const auto call = [](void* user, TenonCall* raw, TenonPrepared* prepared) {
      return detail::call_prepare(static_cast<const Kernel*>(user)->prepare, raw, prepared);
    };
    return add_kernel(types, target, {std::move(prepare), {}, target.accepts}, nullptr, call);
  }

  [[gnu::noinline]] Op kernel(TypeSet types, Run run, const Target& target = {}) const {
    const auto call = [](void* user, TenonCall* raw) {
      return detail::call_run(&static_cast<Kernel*>(user)->run, raw);
    };
    return add_kernel(types, target, {{}, std::move(run), target.accepts}, call, nullptr);
  }

  /// A kernel for each of Ts. `f` takes a Call or a Prepare, and may take a T{} after it to learn the type.
  template <class... Ts, class F>
  Op kernel(F f, const Target& target = {}) const {
    static_assert(sizeof...(Ts) > 0, "name the element types, as in kernel<float>(f)");
    (typed_kernel<Ts>(f, target), ...);
    return *this;
  }

 private:
  struct Kernel {
    std::function<Run(Prepare&)> prepare;
    Run run;
    bool (*accepts)(const Node&);
  };

  template <class F, class... Arguments>
  Op with(F function, Arguments... arguments) const {
    function(op_, arguments...);
    return *this;
  }

  [[gnu::noinline]] Op parameter(void (*add)(TenonOp*, const TenonParameter*), const char* name, Constraint type,
                                 uint32_t flags, int replaced_by = 0) const {
    const TenonParameter described{sizeof described, flags, name, type.variable, type.types.mask, replaced_by};
    return with(add, &described);
  }

  [[gnu::noinline]] Op undefaulted(const char* name, int32_t type, uint32_t flags) const {
    const TenonAttribute described{sizeof described, type, name, 0, nullptr};
    return with(detail::host->add_attribute, &described, flags, nullptr);
  }

  [[gnu::noinline]] Op replacement(int32_t kind, Replacement rule) const {
    return with(detail::host->set_rule, kind, detail::call_replacement, detail::keep(std::move(rule)));
  }

  Op add_kernel(TypeSet types, const Target& target, Kernel made, TenonCallback run,
                decltype(TenonKernel::prepare) prepare) const {
    const auto accepts = [](void* user, const TenonNode* node) -> int32_t {
      const auto test = static_cast<const Kernel*>(user)->accepts;
      bool accepted = false;
      detail::guarded([&] { accepted = test(Node(node)); });
      return accepted ? 1 : 0;
    };
    const TenonKernel described{sizeof described,
                                target.device,
                                types.mask,
                                detail::keep(std::move(made)),
                                run,
                                prepare,
                                target.host_inputs,
                                target.accepts != nullptr ? +accepts : nullptr};
    return with(detail::host->add_kernel, &described);
  }

  template <class T, class F>
  void typed_kernel(const F& f, const Target& target) const {
    if constexpr (std::is_invocable_v<F, Call&, T>) {
      kernel(dtype_of<T>, Run([f](Call& call) { f(call, T{}); }), target);
    } else if constexpr (std::is_invocable_v<F, Prepare&, T>) {
      kernel(
          dtype_of<T>, [f](Prepare& p) -> Run { return f(p, T{}); }, target);
    } else {
      kernel(dtype_of<T>, f, target);
    }
  }

  TenonOp* op_;
};

}  // namespace tenon
