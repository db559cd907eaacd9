#include <backtape/autograd/ops.h>
#include <backtape/nn/init.h>
#include <backtape/nn/losses.h>
#include <backtape/nn/modules/activations.h>
#include <backtape/nn/modules/basic.h>
#include <backtape/nn/names.h>
#include <backtape/nn/network.h>

namespace backtape::nn {

struct Network::Cost {
  const char* name;
  Tensor (*loss)(const Tensor& outputs, const Tensor& targets);
  enum Takes : std::uint8_t { Labels, Rows, Either } takes;
  double threshold;  // above which a single output means class 1
};

namespace {

using Cost = Network::Cost;

Tensor softmax_cost(const Tensor& outputs, const Tensor& targets) { return cross_entropy(outputs, targets); }

constexpr Cost kCosts[] = {
    {"softmax_cross_entropy", softmax_cost, Cost::Either, 0},
    {"cross_entropy", softmax_cost, Cost::Either, 0},
    {"sigmoid_cross_entropy", [](const Tensor& y, const Tensor& t) { return binary_cross_entropy_with_logits(y, t); },
     Cost::Rows, 0},
    {"mse", [](const Tensor& y, const Tensor& t) { return mse_loss(y, t); }, Cost::Rows, 0.5},
    {"hinge", [](const Tensor& y, const Tensor& t) { return multi_margin_loss(y, t); }, Cost::Labels, 0}};

template <class Function>
void append_activation(Sequential& layers) {
  layers.append(Function());
}

constexpr struct {
  const char* name;
  void (*append)(Sequential&);
} kActivations[] = {{"identity", append_activation<Identity>}, {"relu", append_activation<ReLU>},
                    {"sigmoid", append_activation<Sigmoid>},   {"tanh", append_activation<Tanh>},
                    {"elu", append_activation<ELU>},           {"softplus", append_activation<Softplus>}};

constexpr struct {
  const char* name;
  void (*fill)(const Tensor& weight);
} kInitializers[] = {{"default", nullptr},
                     {"normal", [](const Tensor& weight) { init::normal_(weight); }},
                     {"xavier", [](const Tensor& weight) { init::xavier_uniform_(weight); }},
                     {"kaiming", [](const Tensor& weight) { init::kaiming_normal_(weight); }}};

bool is_zero_or_one(const Tensor& y) { return all(y == 0 || y == 1).item<bool>(); }
bool is_one_hot(const Tensor& y) { return y.dim() == 2 && is_zero_or_one(y) && all(sum(y, 1) == 1).item<bool>(); }

}  // namespace

Network::Network(int64_t inputs, NetworkOptions options) : inputs_(inputs), options_(std::move(options)) {
  require(inputs >= 0, "Network: the number of inputs is {}", inputs);
  find_by_name(kInitializers, options_.initializer, "initializer");
}

Network& Network::add(int64_t width, std::string_view activation) {
  require(cost_ == nullptr, "Network: no layer can follow the cost");
  require(width > 0, "Network: a layer's width is {}", width);
  plan_.push_back({width, find_by_name(kActivations, activation, "activation").name});
  build();
  return *this;
}

Network& Network::finish(std::string_view cost) {
  require(!plan_.empty(), "Network: add a layer before the cost");
  const Cost& chosen = find_by_name(kCosts, cost, "cost");
  require(plan_.back().width > 1 || chosen.takes == Cost::Rows,
          "Network: {} needs an output for each class; for one output, use sigmoid_cross_entropy", cost);
  require(plan_.back().activation != "sigmoid" || !std::string_view(chosen.name).ends_with("entropy"),
          "Network: {} takes raw outputs, so leave the last layer's sigmoid out", cost);
  cost_ = &chosen;
  return *this;
}

void Network::build() {
  for (int64_t i = layers_.size() / 2; inputs_ > 0 && i < std::ssize(plan_); ++i) {
    Linear& linear = layers_.append(Linear(i == 0 ? inputs_ : plan_[i - 1].width, plan_[i].width));
    linear.to(type_);
    find_by_name(kActivations, plan_[i].activation, "activation").append(layers_);
    if (const auto fill = find_by_name(kInitializers, options_.initializer, "initializer").fill) {
      fill(linear.weight);
      init::zeros_(linear.bias);
    }
  }
}

void Network::prepare_for(const StateDict& state, const std::string& prefix) {
  const auto first = state.find(prefix + "layers.0.weight");
  if (inputs_ > 0 || first == state.end() || first->second.dim() != 2) return;
  inputs_ = first->second.size(1);
  build();
}

void Network::to(DType type) {
  Module::to(type);
  type_ = type;
}

Tensor Network::as_input(const Tensor& x) const {
  require(layers_.size() > 0, "Network: it has no weights yet; add layers, and give the number of inputs or call fit");
  require((x.dim() == 1 || x.dim() == 2) && x.size(-1) == inputs_,
          "Network: it takes {} inputs for each example, and got the shape {}", inputs_, x.shape());
  return x.to(layers_.at<Linear>(0).weight.dtype());
}

data::Dataset Network::dataset(const Tensor& x, const Tensor& y) {
  require(cost_ != nullptr, "Network: finish it with a cost first");
  require(x.dim() == 2, "Network: x has the shape {}, not [examples, inputs]", x.shape());
  if (inputs_ == 0) inputs_ = x.size(1);
  build();
  const Tensor inputs = as_input(x);
  const int64_t outputs = plan_.back().width;
  const bool are_rows = y.shape() == Shape(x.size(0), outputs);
  require(are_rows || y.shape() == Shape(x.size(0)) || y.shape() == Shape(x.size(0), 1),
          "Network: {} examples and {} outputs take targets of [{}] or {}, not {}", x.size(0), outputs, x.size(0),
          Shape(x.size(0), outputs), y.shape());
  if (are_rows || outputs == 1) {
    const Tensor rows = y.reshape({-1, outputs}).to(inputs.dtype());
    require(cost_->takes == Cost::Rows     ? cost_->threshold != 0 || all(rows >= 0 && rows <= 1).item<bool>()
            : cost_->takes == Cost::Labels ? is_one_hot(rows)
                                           : allclose(sum(abs(rows), 1), ones({1}), 1e-3),
            "Network: the targets are not probabilities that {} can take", cost_->name);
    return data::Dataset(inputs, cost_->takes == Cost::Labels ? argmax(rows, 1) : rows);
  }
  require(equal(y.to(kInt64), y), "Network: with {} outputs, a vector of targets must hold class indices", outputs);
  const Tensor labels = checked_indices(y.flatten().to(kInt64), outputs, "label");
  return data::Dataset(inputs, cost_->takes == Cost::Rows ? one_hot(labels, outputs).to(inputs.dtype()) : labels);
}

bool Network::are_classes(const Tensor& y) const {
  if (plan_.back().width == 1) return is_zero_or_one(y);
  return y.dim() == 1 || y.size(1) == 1 || cost_->takes == Cost::Either || is_one_hot(y);
}

StepFunction Network::step_function(bool has_classes) {
  const bool is_single = plan_.back().width == 1;
  return [this, is_single, has_classes](const data::Batch& batch) -> StepResult {
    const Tensor outputs = layers_(batch.x);
    const Tensor scores = is_single ? outputs.detach() - cost_->threshold : outputs;
    return {cost_->loss(outputs, batch.y), has_classes ? scores : Tensor()};
  };
}

History Network::fit(const Tensor& x, const Tensor& y, const FitOptions& options) {
  data::Dataset training = dataset(x, y);
  std::optional<data::DataLoader> validation;
  if (options.validation_split != 0) {
    const data::HoldOut rows(training.size(), options.validation_split, default_generator()());
    validation.emplace(training.subset(rows.held_out), data::LoaderOptions{.batch = 1024});
    training = training.subset(rows.kept);
  }
  const int64_t batch = options.batch == 0 ? training.size() : options.batch;
  data::DataLoader loader(training, {.batch = batch, .shuffle = batch < training.size()});
  Optimizer optimizer = make_optimizer(options.optimizer, parameters(), {.lr = options.lr});
  has_classes_ = are_classes(y);
  return nn::train(*this, optimizer, loader, step_function(*has_classes_),
                   {.epochs = options.epochs,
                    .validation = validation ? &*validation : nullptr,
                    .patience = options.patience,
                    .on_step = options.on_step,
                    .on_epoch = options.on_epoch});
}

Metrics Network::evaluate(const Tensor& x, const Tensor& y) {
  as_input(x);
  data::DataLoader loader(dataset(x, y), {.batch = 1024});
  if (!has_classes_) has_classes_ = are_classes(y);
  return nn::evaluate(*this, loader, step_function(are_classes(y)));
}

Tensor Network::forward(const Tensor& x) { return layers_(as_input(x)); }

Tensor Network::predict_raw(const Tensor& x) {
  const NoGradGuard no_grad;
  return forward(x);
}

Tensor Network::predict(const Tensor& x) {
  require(cost_ != nullptr, "Network: finish it with a cost first");
  // Any other cost's outputs stand for classes, unless an example may have several.
  const bool is_mse = std::string_view(cost_->name) == "mse";
  require(has_classes_.value_or(!is_mse) || (!is_mse && plan_.back().width == 1),
          "Network: predict gives classes, and its targets {}; use predict_raw for its outputs",
          has_classes_ ? "were not" : "are not known to be");
  const Tensor outputs = predict_raw(x);
  require(!any(isnan(outputs)).item<bool>(), "Network: an output is NaN; is one of the inputs?");
  return outputs.size(-1) > 1 ? argmax(outputs, -1) : (outputs.squeeze(-1) > cost_->threshold).to(kInt64);
}

Network Network::clone() const {
  return std::move(static_cast<Network&>(*clone_of(*this, [this] {
    auto twin = std::make_unique<Network>(inputs_, options_);
    for (const auto& [width, activation] : plan_) twin->add(width, activation);
    twin->cost_ = cost_;
    twin->has_classes_ = has_classes_;
    twin->type_ = type_;
    return twin;
  })));
}

}  // namespace backtape::nn
