#include "supervisor/report/operator_list.h"

#include "common/base/text.h"
#include "memprobe/report.h"

namespace memprobe {

std::string format_operators_text(const std::vector<ListedOperator>& operators) {
  std::string text;
  for (const ListedOperator& listed : operators) {
    const std::string backends = listed.backends.empty() ? "no native kernel" : join(listed.backends, ", ");
    text += printable(listed.schema.text + "  [" + backends + "]") + "\n";
  }
  return text;
}

std::string format_operators_json(const std::vector<ListedOperator>& operators) {
  Json root{{"schema", 1}, {"operators", Json::array()}};
  for (const ListedOperator& listed : operators) {
    root["operators"].push_back(
        {{"name", listed.schema.name}, {"schema", listed.schema.text}, {"backends", listed.backends}});
  }
  return root.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace memprobe
