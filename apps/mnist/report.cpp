#include "apps/mnist/report.h"

#include <backtape/backtape.h>
#include <backtape/data/files.h>

#include "apps/mnist/gradient_check.h"
#include "apps/mnist/html.h"

namespace backtape::mnist {
namespace {

using html::escaped;
using Rows = std::vector<std::vector<std::string>>;

constexpr int64_t kMostClassesShown = 100;
constexpr int64_t kMostMistakes = 20;
constexpr int64_t kMostUnits = 64;

std::string section(std::string_view title, std::string_view caption, const std::string& body) {
  return fmt::format("<section><h2>{}</h2><p>{}</p>\n{}</section>\n", title, caption, body);
}

class Report {
 public:
  explicit Report(const RunResults& run)
      : run_(run),
        classes_(run.classifier.blueprint.schema.classes),
        truths_(run.test.labels.indices),
        best_(max(run.probabilities, 1)) {}

  std::string body() const {
    return fmt::format("<h1>{:.2f}% on {} test examples</h1>\n", 100 * mean(best_.indices == truths_).item(),
                       run_.test.size()) +
           settings() + curves() + "<div class=pair>" + confusion() + class_accuracies() + "</div>" + mistakes() +
           first_layer() + gradient_check();
  }

 private:
  std::string settings() const {
    std::string list = "<ul class=settings>";
    for (const auto& [name, value] : run_.settings)
      list += fmt::format("<li><b>{}</b> {}", escaped(name), escaped(value));
    return section("Settings", "", list + "</ul>");
  }

  std::string curves() const {
    const auto chart = [&](const char* title, double nn::Metrics::* metric, double factor) {
      std::vector<html::Series> lines = {{"training", {}}, {run_.validation_name, {}}};
      for (const nn::Epoch& epoch : run_.history.epochs) {
        lines[0].values.push_back(factor * epoch.training.*metric);
        lines[1].values.push_back(factor * epoch.validation.*metric);
      }
      return html::line_chart(title, lines);
    };
    return section("Learning", "Training figures are means over each epoch's batches. history.csv has the numbers.",
                   "<div class=pair>" + chart("Loss", &nn::Metrics::loss, 1) +
                       chart("Accuracy, %", &nn::Metrics::accuracy, 100) + "</div>");
  }

  static std::vector<int64_t> counts(const Tensor& indices, int64_t size) {
    return index_add(zeros({size}, kInt64), 0, indices, ones_like(indices)).to_vector<int64_t>();
  }

  std::string confusion() const {
    const auto count = std::ssize(classes_);
    if (count > kMostClassesShown) return section("Confusion matrix", "There are too many classes to show one.", "");
    const std::vector<int64_t> cells = counts(truths_ * count + best_.indices, count * count);
    int64_t worst = 1;
    for (int64_t i = 0; i < count * count; ++i) worst = std::max(worst, i % (count + 1) == 0 ? 0 : cells[i]);
    Rows rows = {{""}};
    for (int64_t truth = 0; truth < count; ++truth) {
      rows[0].push_back(escaped(classes_[truth]));
      auto& row = rows.emplace_back(1, escaped(classes_[truth]));
      for (int64_t guess = 0; guess < count; ++guess) {
        const int64_t cell = cells[truth * count + guess];
        row.push_back(fmt::format("<span class=cell style=\"background:{}{:02x}\">{}</span>",
                                  guess == truth ? "#2f6fde" : "#e0730b", guess == truth ? 50 : 170 * cell / worst,
                                  cell == 0 ? "·" : std::to_string(cell)));
      }
    }
    return section("Confusion matrix", "Rows are true classes, and columns predicted ones.", html::table(rows));
  }

  std::string class_accuracies() const {
    const std::vector<int64_t> all = counts(truths_, std::ssize(classes_));
    const std::vector<int64_t> right = counts(truths_[truths_ == best_.indices], std::ssize(classes_));
    Rows rows = {{"Class", "Examples", "Accuracy", ""}};
    for (size_t i = 0; i < classes_.size(); ++i) {
      const double share = static_cast<double>(right[i]) / static_cast<double>(std::max<int64_t>(all[i], 1));
      rows.push_back({escaped(classes_[i]), std::to_string(all[i]),
                      all[i] == 0 ? "-" : fmt::format("{:.1f}%", 100 * share),
                      fmt::format("<meter value={:.3f}></meter>", share)});
    }
    return section("Accuracy for each class", "On the test set.", html::table(rows));
  }

  std::string mistakes() const {
    const Tensor is_wrong = best_.indices != truths_;
    const int64_t shown = std::min(kMostMistakes, sum(is_wrong).item<int64_t>());
    std::string gallery = "<div class=gallery>";
    for (const int64_t i : topk(best_.values * is_wrong, shown).indices.to_vector<int64_t>()) {
      const std::string& truth = classes_[truths_[i].item<size_t>()];
      gallery +=
          fmt::format("<figure>{}<figcaption>{} read as <b>{}</b><br>{:.1f}%, no. {}</figcaption></figure>\n",
                      run_.test.are_pictures() ? html::image(for_png(run_.test.inputs[i]), truth) : "", escaped(truth),
                      escaped(classes_[best_.indices[i].item<size_t>()]), 100 * best_.values[i].item(), i + 1);
    }
    return section("The most confident mistakes",
                   shown == 0 ? "There are none." : "With the model's confidence, and the place in the test set.",
                   gallery + "</div>");
  }

  std::string first_layer() const {
    const Blueprint& blueprint = run_.classifier.blueprint;
    const Tensor all = run_.classifier.network.parameters()[0].detach();
    const Tensor weights = all[Slice(0, kMostUnits)];
    // A table's units are the rows of one picture.
    // The channels of a colour picture stand side by side.
    const Shape input(blueprint.schema.shape);
    Tensor planes = weights[{None, Slice(), Slice(0, 1024)}];
    if (run_.test.are_pictures()) {
      planes = weights.dim() == 2 ? weights.reshape({weights.size(0), -1, input[-2], input[-1]}) : weights;
      planes = planes.transpose(1, 2).flatten(2);
    }
    std::string gallery = run_.test.are_pictures() ? "<div class=\"gallery dense\">" : "<div class=gallery>";
    for (const Tensor& plane : unbind(planes)) {
      const Tensor unit = (plane / maximum(amax(abs(plane)), 1e-30)).unsqueeze(2);
      gallery += html::image(
          (250 - relu(unit) * tensor({26, 135, 239}) - relu(-unit) * tensor({203, 139, 28})).to(kUInt8), "weights");
    }
    return section("The first layer's weights",
                   fmt::format("{} of {} units. Orange is positive, and blue negative.{}", weights.size(0), all.size(0),
                               input.size() == 3 ? " Each shows red, green and blue, from left to right." : ""),
                   gallery + "</div>");
  }

  std::string gradient_check() const {
    const data::Batch batch = run_.classifier.dataset(run_.test).get(arange(std::min<int64_t>(run_.test.size(), 100)));
    Rows rows = {{"Gradient", "float64", "float32", "Differences", ""}};
    for (const Comparison& row : check_gradients(run_.classifier, batch)) {
      rows.push_back({row.gradient, error_text(row.float64), error_text(row.float32), error_text(row.differences),
                      row.passes() ? "ok" : "<b>mismatch</b>"});
    }
    rows.push_back({"Limit", error_text(kFloat64Limit), error_text(kFloat32Limit), error_text(kDifferencesLimit), ""});
    return section("Gradient check",
                   "‖tape − reference‖ / ‖reference‖ on the trained model: against analytic layer gradients "
                   "in both float types, "
                   "and against central differences.",
                   html::table(rows));
  }

  const RunResults& run_;
  const std::vector<std::string>& classes_;
  Tensor truths_;
  ValuesAndIndices best_;
};

}  // namespace

void write_report(const RunResults& run, const std::filesystem::path& folder) {
  std::string csv =
      fmt::format("epoch,training_loss,training_accuracy,{0}_loss,{0}_accuracy,seconds\n", run.validation_name);
  for (int epoch = 0; const auto& [training, validation, seconds] : run.history.epochs) {
    csv += fmt::format("{},{:.6g},{:.6g},{:.6g},{:.6g},{:.4f}\n", ++epoch, training.loss, training.accuracy,
                       validation.loss, validation.accuracy, seconds);
  }
  data::write_file(folder / "history.csv", {csv});
  data::write_file(folder / "report.html", {html::page("backtape: " + folder.string(), Report(run).body())});
}

}  // namespace backtape::mnist
