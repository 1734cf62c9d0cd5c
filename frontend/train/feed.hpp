// The batches of a loop, one after another: cut from samples, or made by the caller.
#pragma once

#include <memory>
#include <variant>

#include "frontend/data/batches.hpp"
#include "frontend/tables/learned.hpp"
#include "tenon/trainer.hpp"

namespace tenon {

struct FedBatch {
  std::variant<Batch, Tensors> arrays;
  int64_t samples;
};

class Feed {
 public:
  virtual ~Feed() = default;

  /// Names it in errors.
  virtual std::string key() const = 0;
  /// The batches in an epoch, or 0 if only its end will tell.
  virtual int64_t count() const = 0;
  /// What it cuts its batches from, if it does.
  virtual const Batches* batches() const { return nullptr; }

  /// Goes to the batch `first` of an epoch of training. Without an epoch, nothing is shuffled or augmented.
  virtual void start(std::optional<int64_t> epoch, int64_t first) = 0;
  virtual bool has_next() = 0;
  virtual FedBatch next() = 0;
};

struct Feeds {
  std::unique_ptr<Feed> train;
  std::unique_ptr<Feed> validation;  ///< if there is any
  tables::Learned learned;
};

/// Both refuse batches of a size that the model cannot take.
Feeds open_feeds(TrainingSession& session, const SessionFile& settings, const FitOptions& options,
                 const tables::Learned& known);
std::unique_ptr<Feed> open_validation_feed(TrainingSession& session, const SessionFile& settings, const Tensors& arrays,
                                           const BatchStream& stream);

}  // namespace tenon
