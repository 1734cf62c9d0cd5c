// Gradients that the host derives from a formula, for rules that would otherwise have to spell them out.
#pragma once

#include <functional>

#include "tenon/pack.hpp"

namespace tenon {

/// Emits nodes that compute results from operands. Any of either may be absent.
using Formula = std::function<Values(const Values& operands)>;

namespace detail {

/// The gradients of the operands at the positions `varied`, and then of the values `outer`, which the formula reads by
/// itself. They are taken in a body, whose inputs are independent even if the operands are one value.
inline Values derive(const Formula& formula, Values operands, const std::vector<int>& varied, const Values& outer,
                     Values result_gradients) {
  Values actual;
  std::vector<Type> types;
  for (const int i : varied) {
    actual.push_back(operands[i]);
    types.push_back(operands[i].type());
  }
  const Body backward = make_body(types, [&](const Values& given) {
    for (size_t k = 0; k < varied.size(); ++k) operands[varied[k]] = given[k];
    const Values results = formula(operands);
    result_gradients.resize(results.size());
    return gradients(results, result_gradients, Values(given).append(outer));
  });
  return inline_body(backward, actual);
}

}  // namespace detail

/// The gradients of the formula's operands, for those of its results. One that is absent or no float has none.
inline Values gradients_of(const Formula& formula, const Values& operands, const Values& result_gradients) {
  std::vector<int> varied;
  for (int i = 0; i < std::ssize(operands); ++i) {
    if (operands[i] && floats.contains(operands[i].dtype())) varied.push_back(i);
  }
  const Values found = detail::derive(formula, operands, varied, {}, result_gradients);
  Values all(operands.size());
  for (size_t k = 0; k < varied.size(); ++k) all[varied[k]] = found[k];
  return all;
}

/// Does a gradient rule's work, given a formula that computes the node's outputs from its inputs. Unlike an expansion,
/// the formula does not take the place of the node, which keeps its kernel.
inline void differentiate_as(Gradient& g, const Formula& formula) {
  std::vector<int> varied;
  for (int i = 0; i < g.input_count(); ++i) {
    if (g.needs(i)) varied.push_back(i);
  }
  const Values captures = g.captures();
  Values outer;
  for (int k = 0; k < std::ssize(captures); ++k) {
    if (g.needs(g.input_count() + k)) outer.push_back(captures[k]);
  }
  Values output_gradients;
  for (int i = 0; i < g.output_count(); ++i) output_gradients.push_back(g.output_grad(i));

  const Values found = detail::derive(formula, g.inputs(), varied, outer, output_gradients);
  auto next = found.begin();
  for (int i = 0; i < g.operand_count(); ++i) {
    if (g.needs(i)) g.set(i, *next++);
  }
}

}  // namespace tenon
