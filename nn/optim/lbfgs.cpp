// After Nocedal and Wright, Numerical Optimization: algorithms 3.5, 3.6 and 7.4.

#include <backtape/autograd/linalg.h>
#include <backtape/autograd/ops.h>
#include <backtape/nn/optim/lbfgs.h>
#include <backtape/nn/optim/optimizers.h>

#include <algorithm>
#include <cmath>

namespace backtape::nn {
namespace {

/// The loss at a distance along a direction.
struct Trial {
  double distance = 0;
  double loss = INFINITY;
  double slope = NAN;
  Tensor gradient{};
};

/// The minimum of the cubic that fits both trials, or else the middle of the range.
double between(const Trial& a, const Trial& b, double low, double high) {
  const double sum = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.distance - b.distance);
  const double root = std::copysign(std::sqrt(sum * sum - a.slope * b.slope), b.distance - a.distance);
  const double least = b.distance - (b.distance - a.distance) * (b.slope + root - sum) / (b.slope - a.slope + 2 * root);
  return std::isfinite(least) ? std::clamp(least, low, high) : (low + high) / 2;
}

/// A trial that meets the conditions, or else the best that was found, which may be the start.
Trial search_line(const Trial& start, double distance, double resolution, const std::function<Trial(double)>& try_at) {
  constexpr double kDecrease = 1e-4;
  constexpr double kCurvature = 0.9;
  constexpr int kMostTrials = 50;
  Trial best = start;
  std::optional<Trial> beyond;  // once there is one, a good step lies between it and the best
  for (int count = 0; count < kMostTrials; ++count) {
    Trial trial = try_at(distance);
    const bool is_lower = trial.loss <= start.loss + kDecrease * distance * start.slope && trial.loss < best.loss;
    if (is_lower && std::abs(trial.slope) <= -kCurvature * start.slope) return trial;
    const Trial before = best;
    if (!is_lower || trial.slope * (beyond ? beyond->distance - distance : 1) >= 0) beyond = is_lower ? best : trial;
    if (is_lower) best = std::move(trial);
    if (!beyond) {
      distance = between(before, best, 2 * distance, 10 * distance);
      continue;
    }
    const auto [low, high] = std::minmax(best.distance, beyond->distance);
    if (high - low < resolution) break;
    distance = between(best, *beyond, std::lerp(low, high, 0.1), std::lerp(low, high, 0.9));
  }
  return best;
}

Tensor as_one_vector(const Tensors& parameters, bool of_gradients) {
  Tensors parts;
  for (const Tensor& parameter : parameters) {
    const Tensor part = of_gradients ? parameter.grad() : parameter.detach();
    parts.push_back(part.defined() ? part.flatten().to(kFloat64) : zeros({parameter.numel()}, kFloat64));
  }
  return cat(parts);
}

void set_from(const Tensors& parameters, const Tensor& point) {
  for (int64_t first = 0; const Tensor& parameter : parameters) {
    parameter.detach().copy_(narrow(point, 0, first, parameter.numel()).reshape(parameter.shape()));
    first += parameter.numel();
  }
}

double largest_of(const Tensor& x) { return x.numel() == 0 ? 0 : amax(abs(x)).item(); }

}  // namespace

LBFGS::LBFGS(const Tensors& params, LBFGSOptions options) : holder_(SGD(params)), options_(options) {
  require(options.lr > 0 && options.max_iter > 0 && options.history_size > 0,
          "LBFGS: lr, max_iter and history_size must be positive");
}

Tensor LBFGS::direction_for(const Tensor& gradient) const {
  Tensor direction = -gradient;
  std::vector<double> shares(moves_.size());
  std::vector<double> curvatures(moves_.size());
  for (size_t i = moves_.size(); i-- > 0;) {
    curvatures[i] = dot(changes_[i], moves_[i]).item();
    shares[i] = dot(moves_[i], direction).item() / curvatures[i];
    direction -= shares[i] * changes_[i];
  }
  if (!moves_.empty()) direction *= curvatures.back() / dot(changes_.back(), changes_.back()).item();
  for (size_t i = 0; i < moves_.size(); ++i)
    direction += (shares[i] - dot(changes_[i], direction).item() / curvatures[i]) * moves_[i];
  return direction;
}

Tensor LBFGS::step(const std::function<Tensor()>& closure) {
  const Tensors& parameters = holder_.parameters();
  zero_grad();
  holder_.step();  // with no gradients it only checks that the parameters are still the model's
  int64_t evaluations = 0;
  Tensor loss;
  const auto evaluate = [&]() -> Trial {
    const GradModeGuard recording(true);
    zero_grad();
    ++evaluations;
    loss = closure().detach();
    require(std::ranges::any_of(parameters, [](const Tensor& x) { return x.grad().defined(); }),
            "LBFGS: the closure gave no parameter a gradient; call backward() in it");
    const Tensor gradient = as_one_vector(parameters, true);
    return std::isfinite(loss.item()) && all_finite(gradient) ? Trial{0, loss.item(), 0, gradient} : Trial();
  };
  Trial here = evaluate();
  const Tensor first_loss = loss;
  require(std::isfinite(here.loss), "LBFGS: the loss is {}, or its gradient is not finite, before the first step",
          loss.item());

  const int64_t budget = options_.max_eval.value_or(options_.max_iter * 5 / 4);
  for (int64_t i = 0; i < options_.max_iter && largest_of(here.gradient) > options_.tolerance_grad; ++i) {
    const Tensor origin = as_one_vector(parameters, false);
    const Tensor direction = direction_for(here.gradient);
    here.distance = 0, here.slope = dot(here.gradient, direction).item();
    const auto try_at = [&](double distance) -> Trial {
      set_from(parameters, origin + distance * direction);
      Trial trial;
      try {
        trial = evaluate();
      } catch (const linalg::LinAlgError&) {  // NOLINT(bugprone-empty-catch): the trial has no loss
      } catch (...) {
        set_from(parameters, origin);
        throw;
      }
      return {distance, trial.loss, trial.gradient.defined() ? dot(trial.gradient, direction).item() : NAN,
              trial.gradient};
    };
    const double first = options_.lr * (moves_.empty() ? std::min(1.0, 1 / sum(abs(here.gradient)).item()) : 1);
    const Trial found =
        here.slope < 0 ? search_line(here, first, options_.tolerance_change / largest_of(direction), try_at) : here;
    const Tensor move = found.distance * direction;
    set_from(parameters, origin + move);
    if (found.distance == 0) {  // the history misleads, or there is nothing more to gain
      if (moves_.empty()) break;
      moves_.clear(), changes_.clear();
      continue;
    }
    if (const Tensor change = found.gradient - here.gradient;
        dot(change, move).item() > 1e-10 * (norm(change) * norm(move)).item()) {
      if (std::ssize(moves_) == options_.history_size) moves_.erase(moves_.begin()), changes_.erase(changes_.begin());
      moves_.push_back(move), changes_.push_back(change);
    }
    const double gain = here.loss - found.loss;
    here = found;
    if (evaluations >= budget || gain < options_.tolerance_change || largest_of(move) <= options_.tolerance_change)
      break;
  }
  return first_loss;
}

data::NamedTensors LBFGS::state_dict() const {
  const Tensor none = zeros({0, as_one_vector(holder_.parameters(), false).numel()}, kFloat64);
  return {{"moves", moves_.empty() ? none : stack(moves_)}, {"changes", moves_.empty() ? none : stack(changes_)}};
}

void LBFGS::load_state_dict(const data::NamedTensors& saved) {
  const int64_t size = as_one_vector(holder_.parameters(), false).numel();
  require(saved.contains("moves") && saved.contains("changes") &&
              saved.at("moves").shape() == saved.at("changes").shape() && saved.at("moves").dim() == 2 &&
              saved.at("moves").size(1) == size,
          "LBFGS: the state is not that of an LBFGS with {} numbers to fit", size);
  const auto recent = [&](const char* name) {
    return unbind(saved.at(name)[Slice(-options_.history_size)].to(kFloat64).clone());
  };
  moves_ = recent("moves");
  changes_ = recent("changes");
}

}  // namespace backtape::nn
