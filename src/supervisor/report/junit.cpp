#include "supervisor/report/junit.h"

#include <fmt/format.h>
#include <pugixml.hpp>

#include <map>
#include <sstream>

#include "common/base/names.h"
#include "common/base/text.h"
#include "supervisor/report/finding_lines.h"
#include "supervisor/report/peak/peak_lines.h"
#include "supervisor/report/peak/resident_lines.h"

namespace memprobe {
namespace {

/// XML has no way to write most control characters, so they are spelled out.
void set_attribute(pugi::xml_node node, const char* name, const std::string& value) {
  node.append_attribute(name) = printable(value).c_str();
}

void count_in(pugi::xml_node suite, const char* counter) {
  for (const pugi::xml_node node : {suite, suite.parent()}) {
    if (pugi::xml_attribute count = node.attribute(counter)) count = count.as_uint() + 1;
  }
}

pugi::xml_node add_counted(pugi::xml_node parent, const char* tag, const std::string& name) {
  pugi::xml_node node = parent.append_child(tag);
  set_attribute(node, "name", name);
  for (const char* counter : {"tests", "failures", "errors"}) node.append_attribute(counter) = 0;
  return node;
}

std::string failure_details(const Result& result) {
  std::string details;
  for (const Finding& finding : result.findings) {
    details += printable(name_of(finding.kind) + ": " + finding.message) + "\n";
    if (finding.program) {
      for (const std::string& line : finding_lines(finding)) details += printable("  " + line) + "\n";
      continue;
    }
    for (const Frame& frame : finding.stack)
      details += printable(fmt::format("  in {} ({})", frame.function, frame.module)) + "\n";
  }
  return details + "again: " + printable(result.reproduce);
}

void add_test_case(pugi::xml_node suite, const Result& result) {
  pugi::xml_node test = suite.append_child("testcase");
  set_attribute(test, "name", result.id);
  set_attribute(test, "classname", "memprobe." + result.probe);
  count_in(suite, "tests");
  if (result.status == Status::fail) {
    pugi::xml_node failure = test.append_child("failure");
    set_attribute(failure, "type", name_of(result.findings.at(0).kind));
    set_attribute(failure, "message", result.findings.at(0).message);
    failure.text() = failure_details(result).c_str();
    count_in(suite, "failures");
  } else if (result.status != Status::pass) {
    // A skipped test reads as green, and a program that failed is not.
    const bool error = result.status == Status::error ||
                       (result.status == Status::rejected && (result.probe == "run" || result.simulated));
    set_attribute(test.append_child(error ? "error" : "skipped"), "message",
                  (result.status == Status::rejected ? "rejected: " : "") + result.reason);
    count_in(suite, error ? "errors" : "skipped");
  }
  if (!result.peak) return;
  std::string shown;
  if (result.simulated) shown = printable(result.summary) + "\n" + describe_card_memory(result) + "\n";
  for (const Peak* peak : peaks_of(result)) {
    if (result.simulated && !peak->gpu) {
      shown += printable("on the host: " + describe_peak(*peak, "peak")) + "\n";
      continue;
    }
    for (const std::string& line : peak_lines(*peak)) shown += printable(line) + "\n";
    for (const std::string& line : describe_advice(*peak)) shown += printable(line) + "\n";
  }
  test.append_child("system-out").text() = shown.c_str();
}

}  // namespace

std::string format_junit(const Report& report) {
  pugi::xml_document document;
  pugi::xml_node root = add_counted(document, "testsuites", "memprobe");
  set_attribute(root, "time", fmt::format("{:.3f}", report.duration_seconds));
  std::map<std::string, pugi::xml_node> suites;
  for (const Result& result : report.results) {
    pugi::xml_node& suite = suites[result.probe];
    if (suite.empty()) {
      suite = add_counted(root, "testsuite", result.probe);
      suite.append_attribute("skipped") = 0;  // Jenkins' schema has no such count on the root
      set_attribute(suite, "hostname", report.platform.host);
      set_attribute(suite, "timestamp", report.started.substr(0, report.started.size() - 1));
    }
    add_test_case(suite, result);
  }
  std::ostringstream text;
  document.save(text, "  ");
  return text.str();
}

}  // namespace memprobe
