#include "tenon/trainer.hpp"

#include <cmath>
#include <optional>

#include "frontend/data/json.hpp"
#include "frontend/train/batch_size.hpp"
#include "frontend/train/finite.hpp"
#include "frontend/train/progress.hpp"
#include "frontend/train/report.hpp"
#include "frontend/train/run_folder.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

/// Without `checkpoint.every`, about this much work is the most that a crash loses.
constexpr double seconds_between_checkpoints = 300;

// In the metadata of checkpoints.
constexpr const char* validation_due_key = "validation is due";
constexpr std::string_view checksum_prefix = "checksum of ";

constexpr std::string_view validation_prefix = "val_";

using Results = std::map<std::string, double>;

Batches validation_batches(TrainingSession& session, const SessionFile& settings, const Tensors& arrays) {
  Batches batches("data.validation", arrays, settings.data.validation, session.inputs(), settings);
  check_batch_sizes(session, batches, settings.data.drop_last);
  return batches;
}

Results evaluate_batches(TrainingSession& session, const SessionFile& settings, Batches& batches) {
  std::map<std::string, Mean> means;
  session.start_validation();
  for (int64_t i = 0; i < batches.count(); ++i) {
    const auto more = within([&] { return batches.key(); }, [&] { return session.evaluate(batches.get(i)); });
    for (const auto& [name, mean] : more) {
      // A loss that the model computes itself is taken for a mean over the batch.
      const bool is_own = name == "loss" && !settings.training.loss["type"];
      const auto samples = static_cast<double>(batches.size(i));
      means[name] += is_own ? Mean{mean.value() * samples, samples} : mean;
    }
  }
  Results results;
  for (const auto& [name, mean] : means) results[text(validation_prefix, name)] = mean.value();
  return results;
}

std::string describe_weights(const TrainingSession& session) {
  int64_t weights = 0;
  int64_t elements = 0;
  for (const WeightInfo& initializer : session.initializers()) {
    if (!initializer.trains) continue;
    weights += 1;
    elements += initializer.value.type.count();
  }
  const auto counted = [](int64_t count, const char* noun) { return text(count, " ", noun, count == 1 ? "" : "s"); };
  return text("training ", counted(weights, "weight"), " with ", counted(elements, "element"));
}

class Loop {
 public:
  Loop(TrainingSession& session, const SessionFile& settings, const FitOptions& options)
      : session_(session),
        replicas_(session.replicas()),
        settings_(settings),
        loop_(settings.loop),
        options_(options),
        train_("data.train", options.train, settings.data.train, session.inputs(), settings) {
    const DataOptions& data = settings.data;
    if (data.drop_last) train_.drop_last();
    check_batch_sizes(session, train_, false);
    if (!options.validation.empty() || !data.validation.empty()) {
      validation_ = validation_batches(session, settings, options.validation);
    }
    require(validation_ || (loop_.monitor.metric.empty() && loop_.validate_every == 0),
            "train.best, train.early_stopping and train.validate_every need data.validation");
    steps_per_epoch_ = ceil_div(train_.count(), loop_.accumulate);
    total_ = loop_.steps > 0 ? loop_.steps : (Dim(loop_.epochs) * steps_per_epoch_).raw();
    require(!settings.output.empty() || !options.resume, "resuming needs an output folder");
    agree_on_the_run();
    if (train_.is_whole() && replicas_.count() > 1 && replicas_.leads()) {
      log::warning("without data.batch_size there are no samples to share, so the replicas gain no speed");
    }
    if (!settings.options.state.entries().empty() && data.shuffle && !train_.is_whole()) {
      log::warning("`state` is carried between shuffled batches; set data.shuffle to false to keep their order");
    }
    if (writes_) open_folder();
  }

  FitEnd run() {
    Progress progress(step_, total_, options_.show_progress && replicas_.leads());
    progress.say(describe_weights(session_));
    if (step_ > 0) progress.say(text("resuming after step ", step_, " of ", total_));
    try {
      const FitEnd end = train(progress);
      await_replica_0();
      return end;
    } catch (const std::exception& error) {
      if (!writes_) throw;
      const std::optional<Replicas::Failure> first = replicas_.regroup(error.what());
      if (!first) throw;
      rescue(progress);
      await_replica_0();
      if (first->rank == replicas_.rank()) throw;
      fail("stopped by replica ", first->rank, ": ", first->message);
    }
  }

 private:
  FitEnd train(Progress& progress) {
    const Stopwatch clock;
    const int64_t first = step_;
    const bool interrupted = !take_steps(progress);
    if (folder_) write_report(folder_->report(), folder_->metrics(), settings_);
    if (interrupted && step_ < total_) {
      progress.say(text("stopped after step ", step_, folder_ ? "; resuming continues from its checkpoint" : ""));
      return FitEnd::interrupted;
    }
    if (out_of_patience()) {
      progress.say(text("stopped early: ", loop_.monitor.metric, " has not improved in ", stale_, " validations"));
    }
    if (writes_) save_finite_model(session_, folder_ ? folder_->model() : "");
    progress.say(text("trained ", step_ - first, " steps in ", duration_text(clock.seconds()),
                      folder_ ? "; wrote " + folder_->model().string() : ""));
    return step_ < total_ ? FitEnd::stopped_early : FitEnd::finished;
  }

  /// False if it was asked to stop.
  bool take_steps(Progress& progress) {
    while (validation_is_due_ || (step_ < total_ && !out_of_patience())) {
      if (!validation_is_due_) take_step(progress);
      if (validation_is_due_) validate(progress);
      // Signals and clocks differ between replicas, and they must decide alike.
      const bool asks_to_stop = options_.should_stop && options_.should_stop();
      const std::vector<double> votes =
          replicas_.sum("the end of a step", {asks_to_stop ? 1.0 : 0.0, checkpoint_is_due() ? 1.0 : 0.0});
      const bool stops = votes[0] > 0;
      if (writes_ && (stops || step_ == total_ || out_of_patience() || votes[1] > 0)) {
        checkpoint();
        if (folder_) folder_->keep_checkpoints(loop_.checkpoints_kept);
      }
      if (stops) return false;
    }
    return true;
  }

  /// After an error, keeps the steps that no checkpoint has. Their weights may be the error's cause, so the older
  /// checkpoints all stay. The first error is the one to raise, so one in here is only a warning.
  void rescue(Progress& progress) {
    try {
      replicas_.agree({{"the step", to_text(step_)}});
      if (step_ == checkpointed_step_) return;
      checkpoint();
      progress.say(text("wrote a checkpoint after step ", step_, ", from which resuming continues"));
    } catch (const std::exception& error) {
      if (folder_) log::warning(text("there is no checkpoint after step ", step_, ": ", std::string(error.what())));
    }
  }

  void agree_on_the_run() const {
    if (replicas_.count() == 1) return;
    Replicas::Texts facts = fixed_settings();
    const Schedule& schedule = loop_.schedule;
    facts["the size of a sample"] = train_.describe_sample();
    facts["the number of validation samples"] = to_text(validation_ ? validation_->samples() : 0);
    facts["the number of steps"] = to_text(total_);
    facts["train.validate_every"] = to_text(loop_.validate_every);
    facts["train.schedule"] =
        to_text(std::vector<double>{static_cast<double>(schedule.type), static_cast<double>(schedule.warmup_steps),
                                    static_cast<double>(schedule.step_size), schedule.gamma});
    replicas_.agree(facts);
  }

  /// No replica leaves before replica 0 has written everything.
  void await_replica_0() const { replicas_.sum("the end of training", {0}); }

  /// Only replica 0 touches the folder, so the hosts need not share it.
  void open_folder() {
    Safetensors checkpoint = replicas_.leads() ? take_folder() : Safetensors();
    checkpoint.metadata = replicas_.broadcast(checkpoint.metadata);
    if (checkpoint.metadata.empty()) {
      if (folder_) folder_->start(options_.resume);
      return;
    }
    within([&] { return "cannot resume from " + settings_.output.string(); }, [&] { restore(checkpoint); });
    if (!folder_) return;
    warn_of_other_data(checkpoint);
    folder_->resume(checkpoint);
  }

  void note_checksums(const char* key, const Batches& batches) {
    for (const auto& [name, sum] : batches.checksums()) {
      checksums_[text(checksum_prefix, "'", name, "' in ", key)] = sum;
    }
  }

  /// Going on with corrected or new data is often meant, so it is allowed.
  void warn_of_other_data(const Safetensors& checkpoint) const {
    std::vector<std::string> changed;
    for (const auto& [key, sum] : checksums_) {
      const auto saved = checkpoint.metadata.find(key);
      if (saved == checkpoint.metadata.end() || saved->second == sum) continue;
      changed.push_back(key.substr(checksum_prefix.size()));
    }
    if (!changed.empty()) log::warning("the data differs from that of the checkpoint: " + join(changed));
  }

  /// Returns the checkpoint to resume from, or an empty one.
  Safetensors take_folder() {
    for (const char* name : {run_file::model, run_file::best_model}) {
      std::error_code absent;
      require(!std::filesystem::equivalent(settings_.model, settings_.output / name, absent), "the model ",
              settings_.model.string(), " is in the output folder, where it would be replaced; set another output");
    }
    note_checksums("data.train", train_);
    if (validation_) note_checksums("data.validation", *validation_);
    folder_.emplace(settings_.output);
    return options_.resume ? folder_->newest_checkpoint().value_or(Safetensors()) : Safetensors();
  }

  /// What resuming cannot change. With these, the step alone gives the position in the data.
  std::map<std::string, std::string> fixed_settings() const {
    return {{"the number of samples", to_text(train_.samples())},
            {"data.batch_size", to_text(settings_.data.batch_size)},
            {"data.shuffle", to_text(Json(settings_.data.shuffle))},
            {"data.drop_last", to_text(Json(settings_.data.drop_last))},
            {"train.accumulate", to_text(loop_.accumulate)},
            {"train.optimizer.type", lowercase(settings_.training.optimizer["type"].text)},
            {"seed", to_text(settings_.options.seed)}};
  }

  bool checkpoint_is_due() const {
    if (loop_.checkpoint_every > 0) return step_ % loop_.checkpoint_every == 0;
    return since_checkpoint_.seconds() >= seconds_between_checkpoints;
  }

  void checkpoint() {
    // An attempt that fails is not repeated for the same step.
    checkpointed_step_ = step_;
    Safetensors content{within([&] { return text("after step ", step_); }, [&] { return finite_state(session_); }),
                        fixed_settings()};
    content.metadata.insert(checksums_.begin(), checksums_.end());
    content.metadata["step"] = to_text(step_);
    if (validation_is_due_) content.metadata[validation_due_key] = "true";
    if (best_) {
      content.metadata["best " + loop_.monitor.metric] = to_text(Json(*best_));
      content.metadata["validations since the best"] = to_text(stale_);
    }
    if (folder_) folder_->add_checkpoint(step_, std::move(content));
    since_checkpoint_ = {};
  }

  void restore(const Safetensors& checkpoint) {
    const auto saved = [&](const std::string& key) {
      require(checkpoint.metadata.contains(key), "the checkpoint lacks ", key);
      return Setting(checkpoint.metadata.at(key));
    };
    for (const auto& [key, value] : fixed_settings()) {
      require(saved(key).text == value, key, " was ", saved(key).text, ", and is now ", value);
    }
    session_.set_state(checkpoint.arrays);
    step_ = saved("step").as_integer();
    require(step_ >= 0 && step_ <= total_, "the checkpoint is at step ", step_, ", and this run has ", total_);
    checkpointed_step_ = step_;
    validation_is_due_ = validation_ && checkpoint.metadata.contains(validation_due_key);
    if (checkpoint.metadata.contains("best " + loop_.monitor.metric)) {
      best_ = saved("best " + loop_.monitor.metric).as_real();
      stale_ = saved("validations since the best").as_integer();
      require(stale_ >= 0 && stale_ <= step_, "the checkpoint counts ", stale_, " validations in ", step_, " steps");
    }
  }

  void take_step(Progress& progress) {
    const Stopwatch clock;
    const int64_t epoch = step_ / steps_per_epoch_;
    if (settings_.data.shuffle && epoch != shuffled_epoch_) train_.shuffle(settings_.options.seed, epoch);
    shuffled_epoch_ = epoch;
    const int64_t first = step_ % steps_per_epoch_ * loop_.accumulate;
    const int64_t last = std::min(first + loop_.accumulate, train_.count()) - 1;
    const double factor = loop_.schedule.factor(step_, total_);
    session_.set_rate_factor(factor);
    if (first == 0) session_.start_epoch();

    double loss = 0;
    int64_t samples = 0;
    for (int64_t i = first; i <= last; ++i) {
      loss = within([&] { return text("step ", step_ + 1); },
                    [&] { return i < last ? session_.accumulate(train_.get(i)) : session_.step(train_.get(i)); });
      samples += train_.size(i);
    }
    ++step_;
    const int64_t interval = loop_.validate_every > 0 ? loop_.validate_every : steps_per_epoch_;
    validation_is_due_ = validation_ && (step_ % interval == 0 || step_ == total_);
    record({{"step", step_},
            {"loss", loss},
            {"lr", session_.learning_rate() * factor},
            {"samples_per_second", std::round(samples / clock.seconds() * 10) / 10}});
    progress.step(step_, loss, samples);
  }

  void validate(Progress& progress) {
    const Results results = evaluate_batches(session_, settings_, *validation_);
    const int64_t epoch = ceil_div(step_, steps_per_epoch_);
    Json::Members members = {{"step", step_}, {"epoch", epoch}, {"val_loss", results.at("val_loss")}};
    std::string line = text("epoch ", epoch, "  step ", step_, "  val_loss ", results.at("val_loss"));
    for (const auto& [name, value] : results) {
      if (name == "val_loss") continue;
      members.emplace_back(name, value);
      line += text("  ", name, " ", value);
    }
    const bool is_best = !loop_.monitor.metric.empty() && note_result(results.at(loop_.monitor.metric));
    validation_is_due_ = false;
    record(members);
    progress.say(is_best ? line + "  (best)" : line);
  }

  /// Saves the model if the result is the best so far. One that is better by no more than min_delta is not.
  bool note_result(double value) {
    const Monitor& monitor = loop_.monitor;
    const std::string measure = monitor.metric.substr(validation_prefix.size());
    const bool maximizes = monitor.follows_metric ? !session_.lower_is_better(measure) : monitor.maximize;
    const bool improves =
        std::isfinite(value) && (!best_ || (maximizes ? value - *best_ : *best_ - value) > monitor.min_delta);
    if (improves && writes_) save_finite_model(session_, folder_ ? folder_->best_model() : "");
    stale_ = improves ? 0 : stale_ + 1;
    if (improves) best_ = value;
    return improves;
  }

  bool out_of_patience() const { return loop_.monitor.patience > 0 && stale_ >= loop_.monitor.patience; }

  void record(const Json::Members& members) {
    const std::string line = to_text(Json::object(members));
    if (folder_) folder_->log(line);
    if (options_.on_record) options_.on_record(line);
  }

  TrainingSession& session_;
  const Replicas& replicas_;
  const SessionFile& settings_;
  const LoopOptions& loop_;
  const FitOptions& options_;
  Batches train_;
  std::optional<Batches> validation_;
  bool writes_ = !settings_.output.empty();
  std::optional<RunFolder> folder_;  ///< replica 0's
  int64_t steps_per_epoch_ = 0;
  int64_t total_ = 0;
  int64_t shuffled_epoch_ = -1;
  std::map<std::string, std::string> checksums_;  ///< of the data; replica 0's
  Stopwatch since_checkpoint_;
  int64_t checkpointed_step_ = 0;

  int64_t step_ = 0;
  bool validation_is_due_ = false;  ///< after step_
  std::optional<double> best_;
  int64_t stale_ = 0;  ///< validations since the best
};

}  // namespace

FitEnd fit(TrainingSession& session, const SessionFile& settings, const FitOptions& options) {
  try {
    return Loop(session, settings, options).run();
  } catch (const std::filesystem::filesystem_error& error) {
    fail("cannot write ", error.path1().string(), ": ", error.code().message());
  }
}

Results evaluate(TrainingSession& session, const SessionFile& settings, const Tensors& arrays) {
  Batches batches = validation_batches(session, settings, arrays);
  return evaluate_batches(session, settings, batches);
}

}  // namespace tenon
