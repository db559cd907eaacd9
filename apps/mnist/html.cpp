#include "apps/mnist/html.h"

#include <backtape/data/formats/pictures.h>

#include <openssl/evp.h>

#include <algorithm>
#include <cmath>

namespace backtape::mnist::html {
namespace {

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; --line: #8884; --s0: #2f6fde; --s1: #e0730b }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: auto; padding: 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0; line-height: 1.2 } h2 { margin: 2rem 0 .4rem; font-size: 1.2rem }
.pair { display: grid; gap: 0 2rem; grid-template-columns: repeat(auto-fit, minmax(min(20rem, 100%), 1fr)) }
.pair > * { min-width: 0 } .scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .15rem .45rem; text-align: right; border-bottom: 1px solid var(--line) }
th:first-child, td:first-child { text-align: left }
td:has(> .cell) { padding: 0 } .cell { display: block; padding: .15rem .4rem }
.settings { columns: 15rem; padding: 0; list-style: none } .settings b { font-weight: 400; opacity: .7 }
.gallery { display: grid; gap: .6rem; grid-template-columns: repeat(auto-fill, minmax(5rem, 1fr)) }
.gallery.dense { gap: .3rem; grid-template-columns: repeat(auto-fill, minmax(3.4rem, 1fr)) }
figure { margin: 0; font-size: .8rem; line-height: 1.3 } img { width: 100%; image-rendering: pixelated; display: block }
svg { width: 100%; font-size: 12px; fill: currentColor } svg line { stroke: var(--line) } meter { width: 5rem }
@media (max-width: 30rem) { table { font-size: 11px } th, td, .cell { padding: .15rem } }
)";

/// A round step that cuts the range into about four.
double tick_step(double range) {
  const double magnitude = std::pow(10, std::floor(std::log10(range / 4)));
  const double ratio = range / 4 / magnitude;
  return magnitude * (ratio > 5 ? 10 : ratio > 2 ? 5 : ratio > 1 ? 2 : 1);
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    safe += std::string_view("&<>\"'").find(letter) == std::string_view::npos
                ? std::string(1, letter)
                : fmt::format("&#{};", static_cast<int>(letter));
  }
  return safe;
}

std::string page(std::string_view title, const std::string& body) {
  return fmt::format(R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{}</title><style>{}</style>
{}</html>
)",
                     escaped(title), kStyle, body);
}

std::string image(const Tensor& picture, std::string_view description) {
  const std::string png = data::png_bytes(picture);
  std::string base64(png.size() / 3 * 4 + 5, 0);
  base64.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(base64.data()),
                                reinterpret_cast<const unsigned char*>(png.data()), static_cast<int>(png.size())));
  return fmt::format(R"(<img alt="{}" src="data:image/png;base64,{}">)", escaped(description), base64);
}

std::string table(const std::vector<std::vector<std::string>>& rows) {
  std::string text = "<div class=scroll><table>";
  for (const auto& row : rows) {
    text += "\n<tr>";
    for (const std::string& cell : row) text += (&row == rows.data() ? "<th>" : "<td>") + cell;
  }
  return text + "</table></div>\n";
}

std::string line_chart(std::string_view title, const std::vector<Series>& lines) {
  double low = INFINITY;
  double high = -INFINITY;
  for (const Series& line : lines) {
    for (const double value : line.values) {
      if (std::isfinite(value)) std::tie(low, high) = std::pair(std::min(low, value), std::max(high, value));
    }
  }
  const double step = tick_step(std::max({high - low, 1e-3 * high, 1e-6}));
  const double bottom = std::floor(low / step);
  const auto ticks = static_cast<int>(std::max(1.0, std::ceil(high / step) - bottom));
  const auto epochs = std::ssize(lines[0].values);
  const auto x = [&](int64_t epoch) {
    return epochs == 1 ? 215 : 50 + 335 * static_cast<double>(epoch - 1) / static_cast<double>(epochs - 1);
  };
  const auto y = [&](double value) { return 210 - 180 * (value / step - bottom) / ticks; };

  std::string svg = fmt::format(
      R"(<svg viewBox="0 0 400 246" role="img" aria-label="{0}"><text x="0" y="14" font-weight="bold">{0}</text>)",
      escaped(title));
  for (int tick = 0; tick <= ticks; ++tick) {
    const double value = (bottom + tick) * step;
    svg += fmt::format(
        R"(<line x1="50" x2="385" y1="{0:.1f}" y2="{0:.1f}"/><text x="44" y="{0:.1f}" dy="4" text-anchor="end">{1:.5g}</text>)",
        y(value), value);
  }
  const auto every = static_cast<int64_t>(std::max(1.0, tick_step(static_cast<double>(epochs) / 2)));
  for (int64_t epoch = every; epoch <= epochs; epoch += every)
    svg += fmt::format(R"(<text x="{:.1f}" y="226" text-anchor="middle">{}</text>)", x(epoch), epoch);
  svg += R"(<text x="215" y="242" text-anchor="middle">epoch</text>)";
  for (size_t i = 0; i < lines.size(); ++i) {
    std::string points;
    for (int64_t epoch = 1; epoch <= epochs; ++epoch) {
      if (const double value = lines[i].values[epoch - 1]; std::isfinite(value))
        points += fmt::format("{:.1f},{:.1f} ", x(epoch), y(value));
    }
    svg += fmt::format(
        R"svg(<polyline points="{1}" fill="none" stroke="var(--s{0})" stroke-width="{2}" stroke-linecap="round"/>)svg"
        R"svg(<text x="{3}" y="14" fill="var(--s{0})">● {4}</text>)svg",
        i, epochs == 1 ? points + points : points, epochs == 1 ? 8 : 2, 220 + 85 * i, escaped(lines[i].name));
  }
  return svg + "</svg>\n";
}

}  // namespace backtape::mnist::html
