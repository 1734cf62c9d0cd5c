// What the handles of settings and sessions hold.
#pragma once

#include <optional>

#include "frontend/c/boundary.hpp"
#include "tenon/tuning.hpp"

namespace tenon::c {

struct Settings : Object {
  static constexpr const char* description = "settings";
  const char* kind() const override { return description; }

  Model load_model(const SessionFile& checked) const {
    return model ? with_adapter(*model, checked.adapter, checked.options) : load_adapted_model(checked);
  }

  Setting tree;
  std::optional<Model> model;  ///< in place of the one that `tree` names
};

struct Session : Object {
  static constexpr const char* description = "a session";

  virtual const std::vector<ValueInfo>& inputs() const = 0;
  virtual const std::vector<ValueInfo>& outputs() const = 0;
  virtual Tensors run(const Tensors& feeds) = 0;
  /// Of the state that it carries between calls.
  virtual void reset() = 0;
};

}  // namespace tenon::c
