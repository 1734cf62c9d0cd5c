#include "frontend/train/feed.hpp"

#include <utility>

#include "frontend/data/filled_inputs.hpp"
#include "frontend/train/batch_size.hpp"
#include "frontend/train/data_sets.hpp"

namespace tenon {
namespace {

class SampleFeed : public Feed {
 public:
  explicit SampleFeed(Batches batches) : batches_(std::move(batches)) {}

  std::string key() const override { return batches_.key(); }
  int64_t count() const override { return batches_.count(); }
  const Batches* batches() const override { return &batches_; }

  void start(std::optional<int64_t> epoch, int64_t first) override {
    if (epoch) batches_.start_epoch(*epoch);
    index_ = first;
  }

  bool has_next() override { return index_ < batches_.count(); }

  FedBatch next() override {
    const int64_t index = index_++;
    return {batches_.get(index), batches_.size(index)};
  }

 private:
  Batches batches_;
  int64_t index_ = 0;
};

class StreamFeed : public Feed {
 public:
  StreamFeed(std::string key, BatchStream stream, const TrainingSession& session, const SessionFile& settings)
      : key_(std::move(key)),
        stream_(std::move(stream)),
        inputs_(session.inputs()),
        carries_state_(!settings.options.state.entries().empty()) {}

  std::string key() const override { return key_; }
  int64_t count() const override { return stream_.count; }

  void start(std::optional<int64_t> /*epoch*/, int64_t first) override {
    stream_.start();
    ahead_ = stream_.next();
    is_read_ahead_ = true;
    require(ahead_.has_value(), key_, " gave no batch",
            has_started_ ? " the second time; a generator can be read only once" : "");
    has_started_ = true;
    for (int64_t i = 0; i < first && has_next(); ++i) is_read_ahead_ = false;
    require(has_next(), key_, " ends before the batch ", first + 1, ", at which the checkpoint stands");
  }

  bool has_next() override {
    if (!is_read_ahead_) ahead_ = stream_.next();
    is_read_ahead_ = true;
    return ahead_.has_value();
  }

  FedBatch next() override {
    has_next();
    Tensors arrays = std::exchange(ahead_, std::nullopt).value();
    is_read_ahead_ = false;
    fill_inputs(arrays, inputs_, carries_state_);
    int64_t samples = 0;
    for (const ValueInfo& input : inputs_) {
      require(arrays.contains(input.name), "a batch of ", key_, " has no array '", input.name, "'");
      const Tensor& array = arrays[input.name] = converted_for(input, arrays[input.name]);
      if (samples == 0 && array.has_shape() && array.rank() > 0) samples = array.shape()[0];
    }
    return {std::move(arrays), std::max<int64_t>(samples, 1)};
  }

 private:
  std::string key_;
  BatchStream stream_;
  std::vector<ValueInfo> inputs_;
  bool carries_state_;
  bool has_started_ = false;
  bool is_read_ahead_ = false;
  std::optional<Tensors> ahead_;
};

std::unique_ptr<Feed> checked_feed(TrainingSession& session, Batches batches, bool may_drop) {
  check_batch_sizes(session, batches, may_drop);
  return std::make_unique<SampleFeed>(std::move(batches));
}

}  // namespace

Feeds open_feeds(TrainingSession& session, const SessionFile& settings, const FitOptions& options,
                 const tables::Learned& known) {
  const DataOptions& data = settings.data;
  Feeds feeds;
  if (options.train_batches) {
    const bool is_given = options.validation_batches || !options.validation.empty() || !data.validation.empty();
    require(is_given || data.validation_share == 0,
            "data.validation cannot hold back a share of batches that are made already");
    feeds.train = std::make_unique<StreamFeed>("the training data", options.train_batches, session, settings);
    if (is_given)
      feeds.validation = open_validation_feed(session, settings, options.validation, options.validation_batches);
    return feeds;
  }

  SessionFile for_samples = settings;
  if (options.validation_batches) {
    for_samples.data.validation.clear();
    for_samples.data.validation_share = 0;
    feeds.validation = open_validation_feed(session, settings, {}, options.validation_batches);
  }
  DataSets sets = open_data_sets(session, for_samples, options.train, options.validation, known);
  if (data.drop_last) sets.train.drop_last();
  feeds.train = checked_feed(session, std::move(sets.train), false);
  if (sets.validation) feeds.validation = checked_feed(session, std::move(*sets.validation), data.drop_last);
  feeds.learned = std::move(sets.learned);
  return feeds;
}

std::unique_ptr<Feed> open_validation_feed(TrainingSession& session, const SessionFile& settings, const Tensors& arrays,
                                           const BatchStream& stream) {
  if (stream) return std::make_unique<StreamFeed>("the validation data", stream, session, settings);
  return checked_feed(session, open_validation(session, settings, arrays), settings.data.drop_last);
}

}  // namespace tenon
