#include "supervisor/report/html/flame_graph.h"

#include <fmt/format.h>

#include "common/base/numbers.h"
#include "supervisor/report/finding_lines.h"
#include "supervisor/report/html/html_page.h"
#include "supervisor/report/html/plot.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

constexpr double kFlameRowHeight = 18;

/// It must hold no character that markup escapes, so it compares through `Math.max`. It only ever sets text.
constexpr const char* kFlameScript = R"(
for (const graph of document.querySelectorAll("svg.flames")) {
  const width = graph.viewBox.baseVal.width;
  const boxes = Array.from(graph.querySelectorAll("svg"), function (node) {
    const start = Number(node.dataset.start);
    return {node, start, end: start + Number(node.dataset.bytes), text: node.querySelector("text").textContent.toLowerCase()};
  });
  for (const chosen of boxes) {
    chosen.node.addEventListener("click", function () {
      const scale = width / (chosen.end - chosen.start);
      for (const box of boxes) {
        const start = Math.max(box.start, chosen.start);
        box.node.setAttribute("x", (start - chosen.start) * scale);
        box.node.setAttribute("width", Math.max(Math.min(box.end, chosen.end) - start, 0) * scale);
      }
    });
  }
  const bar = document.createElement("p");
  const search = bar.appendChild(document.createElement("input"));
  const answer = bar.appendChild(document.createElement("output"));
  const hint = "Click a box to zoom in, and the top one to zoom out.";
  search.type = "search";
  search.placeholder = search.ariaLabel = "Search";
  answer.textContent = hint;
  search.addEventListener("input", function () {
    const wanted = search.value.toLowerCase();
    let bytes = 0;
    let counted = 0;
    for (const box of boxes) {
      if (!box.node.classList.toggle("found", wanted ? box.text.includes(wanted) : false)) continue;
      bytes += Math.max(box.end - Math.max(box.start, counted), 0);
      counted = Math.max(counted, box.end);
    }
    answer.textContent = wanted ? `${(bytes / 2 ** 20).toFixed(1)} MiB, ${(100 * bytes / boxes[0].end).toFixed(1)}% of all` : hint;
  });
  graph.before(bar);
}
)";

}  // namespace

void FlameGraph::add(const Stack& path, Role role, std::int64_t bytes) {
  if (bytes <= 0) return;
  Box* box = &root_;
  const auto enter = [&](const std::string& name, const std::string& source, const std::string& style_class) {
    box = &box->inner[name];
    box->bytes += bytes;
    box->style_class = style_class;
    if (!source.empty()) box->source = source;
  };
  root_.bytes += bytes;
  enter("all", "", "frame");
  for (const Frame& frame : path) {
    const bool has_file = !frame.file.empty();
    enter(has_file ? fmt::format("{}  {}", frame.function, line_of(frame, from_here(frame.file))) : frame.function,
          frame.source, has_file && is_users_python_frame(frame) ? "own" : "frame");
  }
  const char* role_name = kRoleNames.at(static_cast<std::size_t>(role));
  enter(fmt::format("({})", role_name), "", role_name);
  depth_ = std::max(depth_, path.size() + 2);
}

/// A picture within a picture cuts off its text at any width.
void FlameGraph::draw_boxes(pugi::xml_node svg, const Box& outer, std::int64_t start, std::size_t depth) const {
  const double scale = kPictureWidth / static_cast<double>(root_.bytes);
  std::vector<const std::pair<const std::string, Box>*> inner;
  inner.reserve(outer.inner.size());
  for (const auto& entry : outer.inner) inner.push_back(&entry);
  std::ranges::stable_sort(inner, std::greater(), [](const auto* entry) { return entry->second.bytes; });
  for (const auto* entry : inner) {
    const Box& box = entry->second;
    const std::string text = fmt::format("{}  {}  {}", entry->first, roughly_size(box.bytes), box.source);
    pugi::xml_node node = add_element(svg, "svg", "", box.style_class);
    set_numbers(node, {{"x", scale * static_cast<double>(start)},
                       {"y", kFlameRowHeight * static_cast<double>(depth)},
                       {"width", scale * static_cast<double>(box.bytes)},
                       {"height", kFlameRowHeight}});
    node.append_attribute("data-start") = start;
    node.append_attribute("data-bytes") = box.bytes;
    pugi::xml_node face = add_element(node, "rect");
    for (const char* side : {"width", "height"}) face.append_attribute(side) = "100%";
    add_element(face, "title", text);
    add_label(node, 3, 13, "start", text);
    draw_boxes(svg, box, start, depth + 1);
    start += box.bytes;
  }
}

void FlameGraph::draw(pugi::xml_node parent, const std::string& title) const {
  if (root_.bytes != 0)
    draw_boxes(add_picture(parent, title, kFlameRowHeight * static_cast<double>(depth_), "flames"), root_, 0, 0);
}

void add_flame_script(pugi::xml_node body) { body.append_child("script").text() = kFlameScript; }

}  // namespace memprobe
