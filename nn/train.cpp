#include <backtape/autograd/ops.h>
#include <backtape/nn/losses.h>
#include <backtape/nn/train.h>

#include <chrono>
#include <cmath>
#include <cstring>

namespace backtape::nn {
namespace {

using Clock = std::chrono::steady_clock;

/// Sums over the examples of an epoch. An example with several labels counts by the share that is not ignored.
struct Sums {
  double examples = 0;
  double loss = 0;
  double correct = 0;
  double seconds = 0;
};

/// The right guesses, and the labels that count, each as a share of all labels.
std::pair<double, double> shares_correct(const Tensor& scores, const Tensor& target, int64_t ignore_index) {
  const auto share = [](const Tensor& holds) { return sum(holds).item() / static_cast<double>(holds.numel()); };
  if (scores.size(1) == 1) return {share((scores > 0) == (target.reshape(scores.shape()) > 0.5)), 1};
  const Tensor guesses = argmax(scores, 1);
  const Tensor labels = target.dim() == scores.dim() ? argmax(target, 1) : target;
  require(labels.shape() == guesses.shape(), "scores of shape {} do not fit targets of {}", scores.shape(),
          target.shape());
  const Tensor counted = labels != ignore_index;
  return {share(guesses == labels && counted), share(counted)};
}

struct Tally : Sums {
  double weight = 0;  // of the loss: the examples, by their class weights

  /// Runs the step, and returns its result and the batch's loss. That is missing if no label counts.
  std::pair<StepResult, std::optional<double>> add(const StepFunction& step, const data::Batch& batch,
                                                   const data::DataLoader& loader) {
    last_label_count() = {};
    const StepResult result = step(batch);
    require(result.loss.numel() == 1, "the step function's loss has the shape {}; take its mean", result.loss.shape());
    const auto [ignore_index, weights] = last_label_count();
    const double mean_weight = weights.defined() ? mean(weights).item() : 1;
    const double count = loader.share() > 0 ? static_cast<double>(batch.x.size(0)) : 0;
    const auto [right, counted] = result.scores.defined() ? shares_correct(result.scores, batch.y, ignore_index)
                                                          : std::pair<double, double>(NAN, 1);
    double sums[] = {count * counted, count * right, count * mean_weight, 0};
    if (sums[2] != 0) sums[3] = sums[2] * result.loss.item();
    if (loader.group() != nullptr) loader.group()->sum(from_blob(std::span(sums), {4}));
    examples += sums[0];
    correct += sums[1];
    weight += sums[2];
    loss += sums[3];
    return {result, sums[2] != 0 ? std::optional(sums[3] / sums[2]) : std::nullopt};
  }

  Metrics means() const {
    const auto whole = [](double sum) { return std::round(sum * 1e6) / 1e6; };
    return {loss / weight, whole(correct) / whole(examples)};
  }
};

/// Plain records of doubles as the rows of a tensor, and back.
template <class Record>
Tensor as_rows(const std::vector<Record>& records) {
  Tensor rows = zeros({records.size(), sizeof(Record) / sizeof(double)}, kFloat64);
  if (!records.empty()) std::memcpy(rows.mutable_data_ptr(), records.data(), rows.nbytes());
  return rows;
}

template <class Record>
std::vector<Record> as_records(const data::NamedTensors& saved, const char* name) {
  const auto rows = saved.find(name);
  require(rows != saved.end() && rows->second.dtype() == kFloat64 && rows->second.dim() == 2 &&
              rows->second.size(1) * sizeof(double) == sizeof(Record),
          "the checkpoint was not written by nn::train: it has no {}", name);
  std::vector<Record> records(rows->second.size(0));
  if (!records.empty()) std::memcpy(static_cast<void*>(records.data()), rows->second.data_ptr(), rows->second.nbytes());
  return records;
}

class Trainer {
 public:
  Trainer(const Run& run, const StepFunction& step, const TrainOptions& options)
      : run_(run), step_(step), options_(options) {}

  History train() {
    options_.resume ? resume() : run_.loader->leave_broken_epoch();
    if (!run_.model.is_training()) run_.model.train();
    const GradModeGuard recording(true);
    while (std::ssize(history_.epochs) < options_.epochs && !is_out_of_patience() && !history_.interrupted) {
      const bool finished = run_steps();
      require_finite_weights();
      if (group_ != nullptr) group_->share_buffers();
      if (finished) close_epoch();
      if (!options_.checkpoint.empty() && (group_ == nullptr || group_->rank() == 0)) write_checkpoint();
      if (finished && options_.on_epoch && on_any_rank(!options_.on_epoch(history_))) history_.interrupted = true;
    }
    if (!best_.empty() && !history_.interrupted) run_.model.load_state_dict(best_);
    return history_;
  }

 private:
  /// Returns whether it reached the end of the epoch.
  bool run_steps() {
    const auto start = Clock::now();
    const int64_t epoch = std::ssize(history_.epochs);
    const int64_t batches = run_.loader->size();
    int64_t done = run_.loader->position().batch;
    while (done < batches && !history_.interrupted) {
      run_.optimizer.zero_grad();
      const auto [result, counted_loss] = tally_.add(step_, run_.loader->next(), *run_.loader);
      const double loss = counted_loss.value_or(NAN);
      require(std::isfinite(loss) || !counted_loss,
              "training stopped: the loss is {} in batch {} of epoch {}; try a lower learning rate", loss, done + 1,
              epoch + 1);
      result.loss.backward();
      if (options_.clip_norm > 0) clip_grad_norm_(run_.optimizer.parameters(), options_.clip_norm);
      run_.optimizer.step();
      if (run_.schedule != nullptr) run_.schedule->step();
      ++done;
      history_.interrupted =
          options_.on_step && on_any_rank(!options_.on_step({epoch, done, epoch * batches + done, loss}));
    }
    tally_.seconds += std::chrono::duration<double>(Clock::now() - start).count();
    return done == batches;
  }

  bool on_any_rank(bool holds) const {
    if (group_ == nullptr) return holds;
    const Tensor count = tensor(holds ? 1.0 : 0.0);
    group_->sum(count);
    return count.item() > 0;
  }

  void require_finite_weights() const {
    for (const Tensor& parameter : run_.optimizer.parameters()) {
      require(all_finite(parameter),
              "training stopped: a weight became NaN or infinite in epoch {}; try a lower learning rate",
              history_.epochs.size() + 1);
    }
  }

  void close_epoch() {
    const Metrics validation =
        options_.validation != nullptr ? evaluate(run_.model, *options_.validation, step_) : Metrics();
    add_epoch({tally_.means(), validation, tally_.seconds});
    tally_ = {};
    if (options_.patience == 0 || history_.best_epoch != std::ssize(history_.epochs) - 1) return;
    for (const auto& [name, tensor] : run_.model.state_dict()) best_[name] = tensor.clone();
  }

  void add_epoch(const Epoch& epoch) {
    const double lowest = history_.best_epoch < 0 ? INFINITY : history_.epochs[history_.best_epoch].validation.loss;
    if (epoch.validation.loss < lowest) history_.best_epoch = std::ssize(history_.epochs);
    history_.epochs.push_back(epoch);
  }

  bool is_out_of_patience() const {
    return options_.patience > 0 && std::ssize(history_.epochs) - 1 - history_.best_epoch >= options_.patience;
  }

  void write_checkpoint() const {
    data::TensorFile extra{{{"history", as_rows(history_.epochs)},
                            {"tally", as_rows(std::vector<Sums>{tally_})},
                            {"tally_weight", tensor(tally_.weight, kFloat64)}},
                           options_.settings};
    if (options_.validation != nullptr) {
      const auto [seed, epoch, batch] = options_.validation->position();
      extra.tensors["validation"] = tensor({static_cast<int64_t>(seed), epoch, batch});
    }
    for (const auto& [name, tensor] : best_) extra.tensors[kBest + name] = tensor;
    save_checkpoint(run_, options_.checkpoint, extra);
  }

  void resume() {
    const data::TensorFile extra = load_checkpoint(run_, options_.checkpoint, options_.settings);
    for (const Epoch& epoch : as_records<Epoch>(extra.tensors, "history")) add_epoch(epoch);
    for (const Sums& sums : as_records<Sums>(extra.tensors, "tally")) tally_ = {sums, sums.examples};
    if (extra.tensors.contains("tally_weight")) tally_.weight = extra.tensors.at("tally_weight").item();
    if (options_.validation != nullptr && extra.tensors.contains("validation")) {
      const std::vector<int64_t> position = extra.tensors.at("validation").to_vector<int64_t>();
      require(position.size() == 3, "the checkpoint's validation loader is damaged");
      options_.validation->seek({static_cast<std::uint64_t>(position[0]), position[1], position[2]});
    }
    for (const auto& [name, tensor] : extra.tensors) {
      if (name.starts_with(kBest)) best_[name.substr(std::strlen(kBest))] = tensor;
    }
  }

  static constexpr const char* kBest = "best.";

  Run run_;
  data::ProcessGroup* group_ = run_.loader->group();
  const StepFunction& step_;
  const TrainOptions& options_;
  History history_;
  Tally tally_;
  StateDict best_;
};

}  // namespace

History train(Module& model, Optimizer& optimizer, data::DataLoader& loader, const StepFunction& step,
              const TrainOptions& options) {
  require(options.epochs >= 0, "train: the number of epochs is {}", options.epochs);
  require(options.patience == 0 || options.validation != nullptr, "train: early stopping needs validation data");
  require(!options.resume || !options.checkpoint.empty(), "train: resuming needs the checkpoint's path");
  return Trainer({model, optimizer, &loader, options.schedule}, step, options).train();
}

Metrics evaluate(Module& model, data::DataLoader& loader, const StepFunction& step) {
  const EvalGuard guard(model);
  Tally tally;
  for (const data::Batch& batch : loader) tally.add(step, batch, loader);
  return tally.means();
}

EvalGuard::EvalGuard(Module& model) {
  // A model that is in evaluation mode is not written to, so several threads can predict with it.
  bool any_training = false;
  for (const auto& [name, module] : model.named_modules()) {
    modes_.emplace_back(const_cast<Module*>(module), module->is_training());
    any_training |= module->is_training();
  }
  if (any_training) {
    model.eval();
  } else {
    modes_.clear();
  }
}

EvalGuard::~EvalGuard() {
  for (const auto& [module, training] : modes_) module->train(training);  // parents come before their children
}

}  // namespace backtape::nn
