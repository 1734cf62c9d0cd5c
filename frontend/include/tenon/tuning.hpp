// Adapters, new heads, and weights as the framework had them. docs/fine-tuning.md is the manual.
#pragma once

#include <filesystem>

#include "tenon/session_file.hpp"

namespace tenon {

/// The model with the adapter in that folder, which is in PEFT's layout. An empty path changes nothing.
Model with_adapter(const Model& model, const std::filesystem::path& folder, const SessionOptions& options = {});

/// Loads the settings' `model`, with their `adapter`.
Model load_adapted_model(const SessionFile& settings);

/// A model with the keys `head` and `lora` applied, and the options under which it trains as they say.
struct Tuning {
  Tuning(Model base, const SessionOptions& options, TrainingOptions given);

  Model model;
  TrainingOptions training;
};

/// A session of that model.
TrainingSession open_training(const Model& base, const SessionOptions& options, const TrainingOptions& training);

/// What a session has trained, in the form to ship: an adapter is merged into float weights, and its dispensable
/// losses are gone if that spares an input. All replicas call it.
Model shipped_model(const TrainingSession& session, const SessionOptions& options = {});

bool has_adapter(const TrainingSession& session);

/// Writes the session's adapter, and the other weights that train, in PEFT's layout. All replicas call it.
void save_adapter(const TrainingSession& session, const std::filesystem::path& folder,
                  const SessionOptions& options = {});

/// The weights that train, by the names and in the layouts of the framework from which the model was exported. One
/// that cannot be traced back keeps the file's.
Tensors framework_weights(const TrainingSession& session, const SessionOptions& options = {});

/// As TrainingSession::set_weights, but each weight may also have the framework's name and layout.
void set_framework_weights(TrainingSession& session, const Tensors& weights, const SessionOptions& options = {});

/// Writes all of a model's parameters in that way, as a .safetensors file.
void save_framework_weights(const Model& model, const std::filesystem::path& file, const SessionOptions& options = {});
bool is_safetensors(const std::filesystem::path& file);

}  // namespace tenon
