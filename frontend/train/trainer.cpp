#include "tenon/trainer.hpp"

#include <cmath>
#include <optional>

#include "frontend/train/best_so_far.hpp"
#include "frontend/train/data_checksums.hpp"
#include "frontend/train/data_sets.hpp"
#include "frontend/train/evaluation.hpp"
#include "frontend/train/event_file.hpp"
#include "frontend/train/feed.hpp"
#include "frontend/train/finite.hpp"
#include "frontend/train/plateau.hpp"
#include "frontend/train/progress.hpp"
#include "frontend/train/report.hpp"
#include "frontend/train/run_folder.hpp"
#include "tenon/support/files.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"
#include "tenon/tuning.hpp"

namespace tenon {
namespace {

/// Without `checkpoint.every`, about this much work is the most that a crash loses.
constexpr double seconds_between_checkpoints = 300;
constexpr double seconds_between_reports = 5;

// In the metadata of checkpoints.
constexpr const char* validation_due_key = "validation is due";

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

/// A run that resumes keeps its classes and means, even if its table has changed. Only replica 0 has the folder.
tables::Learned lessons_to_keep(const Replicas& replicas, const SessionFile& settings, const FitOptions& options) {
  if (!options.resume || settings.data.arrays.empty() || settings.output.empty()) return {};
  const bool has_run = replicas.leads() && !list_checkpoints(settings.output).empty();
  const std::string json = tables::to_json(has_run ? saved_lessons(settings) : tables::Learned());
  return tables::parse_learned(replicas.broadcast(Replicas::Texts{{"learned", json}}).at("learned"));
}

std::string size_of_feed(const Feed* feed) {
  if (feed == nullptr) return "0";
  return feed->batches() != nullptr ? to_text(feed->batches()->samples()) : "that of an iterable";
}

class Loop {
 public:
  Loop(TrainingSession& session, const SessionFile& settings, const FitOptions& options)
      : session_(session),
        replicas_(session.replicas()),
        settings_(settings),
        loop_(settings.loop),
        options_(options),
        feeds_(open_feeds(session, settings, options, lessons_to_keep(replicas_, settings, options))) {
    require(validation_ || (loop_.monitor.metric.empty() && loop_.validate_every == 0),
            "train.best, train.early_stopping and train.validate_every need data.validation");
    require(validation_ || !has_plateau(), "the schedule 'plateau' needs data.validation");
    steps_per_epoch_ = ceil_div(train_.count(), loop_.accumulate);
    total_ = loop_.steps > 0 ? loop_.steps : (Dim(loop_.epochs) * steps_per_epoch_).raw();
    require(total_ > 0 || !loop_.schedule.needs_total(), "the schedule needs `steps`, since the data has no length");
    require(!settings.output.empty() || !options.resume, "resuming needs an output folder");
    agree_on_the_run();
    const Batches* batches = train_.batches();
    if (batches != nullptr && batches->is_whole() && replicas_.count() > 1 && replicas_.leads()) {
      log::warning("without data.batch_size there are no samples to share, so the replicas gain no speed");
    }
    if (!settings.options.state.entries().empty() && settings.data.shuffle && batches != nullptr &&
        !batches->is_whole()) {
      log::warning("`state` is carried between shuffled batches; set data.shuffle to false to keep their order");
    }
    if (writes_) open_folder();
    if (folder_) open_records();
    if (options.on_learned && !feeds_.learned.empty()) options.on_learned(tables::to_json(feeds_.learned));
  }

  FitEnd run() {
    Progress progress(step_, total_, options_.show_progress && replicas_.leads());
    progress.say(describe_weights(session_));
    if (step_ > 0) progress.say(text("resuming after step ", step_, total_ > 0 ? text(" of ", total_) : ""));
    try {
      const FitEnd end = train(progress);
      await_replica_0();
      return end;
    } catch (const std::exception& error) {
      if (!writes_) throw;
      try_to_report("failed");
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
    report(is_complete() ? "finished" : interrupted ? "interrupted" : "stopped early");
    if (interrupted && !is_complete()) {
      progress.say(text("stopped after step ", step_, folder_ ? "; resuming continues from its checkpoint" : ""));
      return FitEnd::interrupted;
    }
    if (best_.is_out_of_patience()) {
      progress.say(text("stopped early: ", loop_.monitor.metric, " has not improved in ", best_.validations_since(),
                        " validations"));
    }
    // Merging an adapter copies the weights, which take the place of their packed forms.
    if (writes_ && has_adapter(session_)) session_.release_programs();
    if (writes_) save(run_file::model, run_file::adapter);
    progress.say(text("trained ", step_ - first, " steps in ", duration_text(clock.seconds()),
                      folder_ ? "; wrote " + folder_->model().string() : ""));
    return is_complete() ? FitEnd::finished : FitEnd::stopped_early;
  }

  /// False if it was asked to stop.
  bool take_steps(Progress& progress) {
    while (validation_is_due_ || (!is_complete() && !best_.is_out_of_patience())) {
      if (!validation_is_due_) take_step(progress);
      if (validation_is_due_) validate(progress);
      if (!since_report_ || since_report_->seconds() >= seconds_between_reports) try_to_report(Standing::running);
      // Signals and clocks differ between replicas, and they must decide alike.
      const bool asks_to_stop = options_.should_stop && options_.should_stop();
      const bool asks_to_finish = options_.should_finish && options_.should_finish();
      const std::vector<double> votes = replicas_.sum(
          "the end of a step", {asks_to_stop ? 1.0 : 0.0, asks_to_finish ? 1.0 : 0.0, checkpoint_is_due() ? 1.0 : 0.0});
      const bool stops = votes[0] > 0;
      const bool finishes = votes[1] > 0;
      if (writes_ && (stops || finishes || is_complete() || best_.is_out_of_patience() || votes[2] > 0)) {
        checkpoint();
        if (folder_) folder_->keep_checkpoints(loop_.checkpoints_kept);
      }
      if (stops || finishes) return !stops;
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
    const Plateau& plateau = schedule.plateau;
    if (train_.batches() != nullptr) facts["the size of a sample"] = train_.batches()->source().describe();
    facts["the number of validation samples"] = size_of_feed(validation_);
    facts["the number of steps"] = to_text(total_);
    facts["train.validate_every"] = to_text(loop_.validate_every);
    facts["train.schedule"] = to_text(std::vector<double>{
        static_cast<double>(schedule.type), static_cast<double>(schedule.warmup_steps),
        static_cast<double>(schedule.step_size), schedule.gamma, plateau.factor, static_cast<double>(plateau.patience),
        plateau.threshold, static_cast<double>(plateau.cooldown), plateau.min_lr});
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
    checksums_.warn_of_changes(checkpoint);
    folder_->resume(checkpoint);
  }

  void open_records() {
    if (!feeds_.learned.empty()) write_atomically(folder_->learned(), tables::to_json(feeds_.learned));
    report_.emplace(folder_->metrics());
    if (loop_.tensorboard) events_.emplace(folder_->events(), step_);
  }

  /// Returns the checkpoint to resume from, or an empty one.
  Safetensors take_folder() {
    for (const char* name : {run_file::model, run_file::best_model}) {
      std::error_code absent;
      require(!std::filesystem::equivalent(settings_.model, settings_.output / name, absent), "the model ",
              settings_.model.string(), " is in the output folder, where it would be replaced; set another output");
    }
    checksums_.add("data.train", train_);
    if (validation_) checksums_.add("data.validation", *validation_);
    folder_.emplace(settings_.output);
    return options_.resume ? folder_->newest_checkpoint().value_or(Safetensors()) : Safetensors();
  }

  /// What resuming cannot change. With these, the position in the data means the same.
  std::map<std::string, std::string> fixed_settings() const {
    return {{"the number of samples", size_of_feed(&train_)},
            {"data.batch_size", to_text(settings_.data.batch_size)},
            {"data.shuffle", to_text(Json(settings_.data.shuffle))},
            {"data.drop_last", to_text(Json(settings_.data.drop_last))},
            {"data.bucket", to_text(Json(settings_.data.bucket))},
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
    checksums_.save(content);
    content.metadata["step"] = to_text(step_);
    content.metadata["epochs done"] = to_text(epoch_);
    content.metadata["batches done in the epoch"] = to_text(batch_);
    content.metadata["seconds"] = to_text(Json(seconds()));
    if (has_plateau()) content.metadata["plateau"] = plateau_.saved();
    if (validation_is_due_) content.metadata[validation_due_key] = "true";
    best_.save(content);
    if (events_) events_->flush();
    if (folder_) folder_->add_checkpoint(step_, std::move(content));
    since_checkpoint_ = {};
  }

  void restore(const Safetensors& checkpoint) {
    for (const auto& [key, value] : fixed_settings()) {
      const std::string was = (key == "data.bucket" ? saved_or(checkpoint, key, "false") : saved(checkpoint, key)).text;
      require(was == value, key, " was ", was, ", and is now ", value);
    }
    session_.set_state(checkpoint.arrays);
    step_ = saved(checkpoint, "step").as_integer();
    require(step_ >= 0 && (step_ <= total_ || total_ == 0), "the checkpoint is at step ", step_, ", and this run has ",
            total_);
    const int64_t per_epoch = std::max<int64_t>(steps_per_epoch_, 1);
    epoch_ = saved_or(checkpoint, "epochs done", to_text(step_ / per_epoch)).as_integer();
    batch_ =
        saved_or(checkpoint, "batches done in the epoch", to_text(step_ % per_epoch * loop_.accumulate)).as_integer();
    const bool is_inside = train_.batches() == nullptr || batch_ < train_.count();
    require(epoch_ >= 0 && epoch_ <= step_ && batch_ >= 0 && is_inside, "the checkpoint is at no batch of the data");
    earlier_seconds_ = saved_or(checkpoint, "seconds", "0").as_real();
    if (has_plateau() && checkpoint.metadata.contains("plateau"))
      plateau_ = PlateauDrops(saved(checkpoint, "plateau").text);
    checkpointed_step_ = step_;
    validation_is_due_ = validation_ && checkpoint.metadata.contains(validation_due_key);
    best_.restore(checkpoint, step_);
  }

  /// They are all taken before the step begins, so that a failure to make one leaves no step half done.
  std::vector<FedBatch> batches_of_step() {
    if (started_epoch_ != epoch_) train_.start(epoch_, batch_);
    started_epoch_ = epoch_;
    std::vector<FedBatch> batches;
    while (std::ssize(batches) < loop_.accumulate && train_.has_next()) batches.push_back(train_.next());
    return batches;
  }

  void take_step(Progress& progress) {
    const Stopwatch clock;
    const std::vector<FedBatch> batches = batches_of_step();
    const double factor = loop_.schedule.factor(step_, total_) * plateau_.factor();
    session_.set_rate_factor(factor);
    if (batch_ == 0) session_.start_epoch();

    double loss = 0;
    int64_t samples = 0;
    for (const FedBatch& batch : batches) {
      const auto pass = [&](const auto& arrays) {
        return &batch == &batches.back() ? session_.step(arrays) : session_.accumulate(arrays);
      };
      loss = within([&] { return text("step ", step_ + 1); }, [&] { return std::visit(pass, batch.arrays); });
      samples += batch.samples;
    }
    const std::exception_ptr failure = advance(std::ssize(batches));
    const bool is_at_interval = loop_.validate_every > 0 ? step_ % loop_.validate_every == 0 : batch_ == 0;
    validation_is_due_ = validation_ && (is_at_interval || is_complete());
    record({.step = step_,
            .values = {{"loss", loss},
                       {"lr", session_.learning_rate() * factor},
                       {"samples_per_second", std::round(samples / clock.seconds() * 10) / 10}}});
    progress.step(step_, loss, samples);
    if (failure) std::rethrow_exception(failure);
  }

  /// Moves past a step. Whether it ends an epoch takes a look at the next batch, whose error is returned, so that the
  /// step is still logged.
  std::exception_ptr advance(int64_t batches) {
    ++step_;
    batch_ += batches;
    try {
      if (train_.has_next()) return nullptr;
    } catch (const std::exception&) {
      return std::current_exception();
    }
    ++epoch_;
    batch_ = 0;
    return nullptr;
  }

  void validate(Progress& progress) {
    const ValidationResults results = evaluate_feed(session_, *validation_);
    Record logged{step_, batch_ == 0 ? epoch_ : epoch_ + 1, {{"val_loss", results.at("val_loss")}}};
    for (const auto& [name, value] : results) {
      if (name != "val_loss") logged.values.emplace_back(name, value);
    }
    std::string line = text("epoch ", logged.epoch, "  step ", step_);
    for (const auto& [name, value] : logged.values) line += text("  ", name, " ", value);
    const double watched = results.at(watched_metric());
    if (!loop_.monitor.metric.empty() && note_result(watched)) line += "  (best)";
    const double rate = session_.learning_rate();
    if (has_plateau() && plateau_.note(loop_.schedule.plateau, watched, maximizes(), rate)) {
      line += text("  (lr drops to ", rate * plateau_.factor(), ")");
    }
    validation_is_due_ = false;
    record(logged);
    progress.say(line);
  }

  std::string watched_metric() const { return loop_.monitor.metric.empty() ? "val_loss" : loop_.monitor.metric; }

  bool maximizes() const {
    const Monitor& monitor = loop_.monitor;
    if (monitor.metric.empty()) return false;
    const std::string measure = monitor.metric.substr(validation_prefix.size());
    return monitor.follows_metric ? !session_.lower_is_better(measure) : monitor.maximize;
  }

  /// Saves the model if the result is the best so far.
  bool note_result(double value) {
    if (!best_.is_improved_by(value, maximizes())) {
      best_.stay();
      return false;
    }
    if (writes_) save(run_file::best_model, run_file::best_adapter);
    best_.improve(value, step_);
    return true;
  }

  void save(const char* model, const char* adapter) const {
    save_finite_model(session_, settings_.output / model, settings_.options);
    if (has_adapter(session_)) save_adapter(session_, settings_.output / adapter, settings_.options);
  }

  bool has_plateau() const { return loop_.schedule.type == Schedule::Type::plateau; }
  bool is_complete() const { return loop_.steps > 0 ? step_ >= loop_.steps : epoch_ >= loop_.epochs; }
  double seconds() const { return earlier_seconds_ + since_start_.seconds(); }

  void record(const Record& logged) {
    const std::string line = logged.line();
    if (folder_) folder_->log(line);
    if (report_) report_->add(logged);
    if (events_) events_->add(logged);
    if (options_.on_record) options_.on_record(line);
  }

  void report(const char* status) {
    since_report_.emplace();
    if (!report_ || !folder_) return;
    Standing standing{status, total_, seconds()};
    const std::optional<double>& best = best_.value();
    if (best && best_.step() > 0) standing.best = {loop_.monitor.metric, *best, best_.step()};
    report_->write(folder_->report(), settings_, standing);
    if (events_) events_->flush();
  }

  /// A page that cannot be written is no reason to stop, and must not hide another error.
  void try_to_report(const char* status) {
    try {
      report(status);
    } catch (const Error& error) {
      log::debug(error.what());
    }
  }

  TrainingSession& session_;
  const Replicas& replicas_;
  const SessionFile& settings_;
  const LoopOptions& loop_;
  const FitOptions& options_;
  Feeds feeds_;
  Feed& train_ = *feeds_.train;
  Feed* validation_ = feeds_.validation.get();
  bool writes_ = !settings_.output.empty();
  std::optional<RunFolder> folder_;  ///< replica 0's
  std::optional<Report> report_;
  std::optional<EventFile> events_;
  int64_t steps_per_epoch_ = 0;
  int64_t total_ = 0;  ///< steps; 0 if they are not known
  int64_t started_epoch_ = -1;
  DataChecksums checksums_;  ///< replica 0's
  Stopwatch since_start_;
  std::optional<Stopwatch> since_report_;
  Stopwatch since_checkpoint_;
  int64_t checkpointed_step_ = 0;

  int64_t step_ = 0;
  int64_t epoch_ = 0;  ///< epochs done
  int64_t batch_ = 0;  ///< batches done in the coming one
  double earlier_seconds_ = 0;
  PlateauDrops plateau_;
  bool validation_is_due_ = false;  ///< after step_
  BestSoFar best_{loop_.monitor};
};

}  // namespace

FitEnd fit(TrainingSession& session, const SessionFile& settings, const FitOptions& options) {
  try {
    return Loop(session, settings, options).run();
  } catch (const std::filesystem::filesystem_error& error) {
    fail("cannot write ", error.path1().string(), ": ", error.code().message());
  }
}

}  // namespace tenon
