#pragma once

#include <map>
#include <pugixml.hpp>

#include "memprobe/peak.h"

namespace memprobe {

/// Bytes by the way that leads to them. It is whole without the page's script, which adds zooming and a search.
class FlameGraph {
 public:
  /// The path starts with its outermost frame.
  void add(const Stack& path, Role role, std::int64_t bytes);
  void draw(pugi::xml_node parent, const std::string& title) const;

 private:
  struct Box {
    std::int64_t bytes = 0;
    std::string source;
    std::string style_class;
    std::map<std::string, Box> inner;
  };

  void draw_boxes(pugi::xml_node svg, const Box& outer, std::int64_t start, std::size_t depth) const;

  Box root_;
  std::size_t depth_ = 0;
};

/// For the end of a page that has flame graphs.
void add_flame_script(pugi::xml_node body);

}  // namespace memprobe
