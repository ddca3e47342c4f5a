#pragma once

#include <pugixml.hpp>

#include <string>

namespace memprobe {

/// A page that loads nothing. Text goes in only as text nodes, so it can never become markup.
class HtmlPage {
 public:
  explicit HtmlPage(const std::string& title);

  [[nodiscard]] pugi::xml_node body() const { return body_; }
  [[nodiscard]] std::string text() const;

 private:
  pugi::xml_document document_;
  pugi::xml_node body_;
};

/// Control characters other than a line's end are spelled out.
pugi::xml_node add_element(pugi::xml_node parent, const char* tag, const std::string& text = "",
                           const std::string& style_class = "");

}  // namespace memprobe
