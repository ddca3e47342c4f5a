#include "supervisor/report/html/html_page.h"

#include <sstream>

#include "common/base/text.h"

namespace memprobe {
namespace {

/// It must hold no character that markup escapes.
constexpr const char* kStyle = R"(
:root { color-scheme: light dark; --rule: #8885; --faint: light-dark(#555, #aaa); }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin: 0; }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; border-bottom: 1px solid var(--rule); }
p { margin: .4rem 0; white-space: pre-wrap; }
article { border-left: 3px solid; padding-left: .8rem; margin: 1rem 0; }
pre { font-size: 13px; background: #8881; padding: .5rem .7rem; margin: .4rem 0; white-space: pre-wrap; }
table { border-collapse: collapse; }
td, th { text-align: left; vertical-align: top; padding: .15rem 1.2rem .15rem 0; border-bottom: 1px solid var(--rule); }
th { white-space: nowrap; }
summary { cursor: pointer; color: var(--faint); }
.faint { color: var(--faint); }
h1.fail, h2.fail { color: #d33; }
h1.error, h2.error { color: #b70; }
h1.pass, h2.pass { color: #294; }
article.fail { border-color: #d33; }
svg.picture { width: 100%; font-size: 12px; }
svg text { fill: var(--hue, var(--faint)); }
.flames text { fill: #111; pointer-events: none; white-space: pre; }
.flames rect { stroke: Canvas; cursor: pointer; }
.flames .found { --hue: #fd3; }
input { margin-right: 1rem; }
output { color: var(--faint); }
line { stroke: var(--hue, var(--rule)); }
text.limit { stroke: Canvas; stroke-width: 4; paint-order: stroke; }
line.limit { stroke-dasharray: 6 3; }
polyline { fill: none; stroke: var(--hue); stroke-width: 2; }
polygon, rect, circle { fill: var(--hue); }
.live, .parameters { --hue: #59d; }
.resident, .activations { --hue: #e93; }
.shared, .gradients { --hue: #5b8; }
.optimizer { --hue: #b8d; }
.tensors { --hue: #e89; }
.other { --hue: #aab; }
.frame { --hue: #ddd; }
.own { --hue: #bde; }
.whole { --hue: light-dark(#222, #eee); }
.phase-loading { --hue: #888; }
.phase-forward { --hue: #d80; }
.phase-backward { --hue: #287; }
.phase-optimizer { --hue: #85b; }
.limit { --hue: #d33; }
)";

}  // namespace

HtmlPage::HtmlPage(const std::string& title) {
  pugi::xml_node root = document_.append_child("html");
  root.append_attribute("lang") = "en";
  pugi::xml_node head = root.append_child("head");
  head.append_child("meta").append_attribute("charset") = "utf-8";
  pugi::xml_node viewport = head.append_child("meta");
  viewport.append_attribute("name") = "viewport";
  viewport.append_attribute("content") = "width=device-width";
  pugi::xml_node policy = head.append_child("meta");
  policy.append_attribute("http-equiv") = "Content-Security-Policy";
  policy.append_attribute("content") = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";
  add_element(head, "title", title);
  head.append_child("style").text() = kStyle;
  body_ = root.append_child("body");
}

std::string HtmlPage::text() const {
  std::ostringstream text;
  text << "<!DOCTYPE html>\n";
  document_.save(text, "", pugi::format_indent | pugi::format_no_declaration);
  return text.str();
}

pugi::xml_node add_element(pugi::xml_node parent, const char* tag, const std::string& text,
                           const std::string& style_class) {
  pugi::xml_node element = parent.append_child(tag);
  if (!style_class.empty()) element.append_attribute("class") = style_class.c_str();
  std::string shown;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) shown += (shown.empty() ? "" : "\n") + printable(line);
  // Without a text node an empty element would close itself, which HTML does not understand.
  element.append_child(pugi::node_pcdata).set_value(shown.c_str());
  return element;
}

}  // namespace memprobe
