#include "in_process/program/counting/outbox.h"

#include <memory>

#include "in_process/program/python/interpreter.h"
#include "in_process/program/runtime/connection.h"
#include "in_process/program/runtime/environment.h"
#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {
namespace {

/// Its lock keeps the batches in order. It is the one lock that is held while sending, and no count needs it.
struct Sender {
  Message unsent;
  bool has_sent;
  bool is_behind;
  pid_t parent;
  std::uint32_t inherited_sites;
};

constinit Guarded<Sender> sender;

/// Makes a connection if there is anything to send, and says whether all went out.
bool send_batch(Sender& own, std::span<const char> question, std::optional<Connection>& connection) {
  BatchRecord batch{.first = !own.has_sent,
                    .forked = levels.fork_depth != 0,
                    .parent = own.parent,
                    .inherited_sites = own.inherited_sites,
                    .library_changes = library_changes(),
                    .python = python_place()};
  with_counts([&](Counts& counts) {
    Message& outbox = counts.own.outbox;
    program->skipped_counts += outbox.is_cut() ? 1 : 0;
    if (!outbox.is_cut()) own.unsent.send(outbox.bytes().data(), outbox.bytes().size());
    outbox.clear();
    batch.block_tables = address_of(&counts.tables);
  });
  batch.bytes = own.unsent.bytes().size() + question.size();
  read_rank(batch.rank);
  if (batch.bytes != 0 && !own.unsent.is_cut()) {
    connection.emplace().send(&batch, sizeof batch);
    for (const std::span<const char> part : {std::span<const char>(own.unsent.bytes()), question})
      connection->send(part.data(), part.size());
  }
  const bool was_sent = connection && connection->finish();
  if (was_sent) {
    ++program->sent_batches;
    own.has_sent = true;
    own.unsent.clear();
  }
  const bool is_behind = own.unsent.is_cut() || !own.unsent.bytes().empty();
  if (std::exchange(own.is_behind, is_behind) != is_behind)
    is_behind ? ++program->unheard_processes : --program->unheard_processes;
  return was_sent;
}

}  // namespace

void send_outbox() {
  std::optional<Connection> connection;
  sender.with([&](Sender& own) { send_batch(own, {}, connection); });
}

bool ask_supervisor(Message& question) {
  std::optional<Connection> connection;
  bool was_sent = false;
  sender.with([&](Sender& own) { was_sent = !question.is_cut() && send_batch(own, question.bytes(), connection); });
  question.clear();
  std::array<char, 1024> part{};
  ssize_t count = -1;
  while (was_sent && connection && (count = connection->receive(part)) > 0)
    question.send(part.data(), static_cast<std::size_t>(count));
  return count == 0 && !question.bytes().empty() && !question.is_cut();
}

bool has_sent_counts() {
  bool has_sent = false;
  sender.with([&](const Sender& own) { has_sent = own.has_sent || own.is_behind; });
  return has_sent;
}

/// Another thread may have been sending, so the pages of its message are left alone.
void forget_outbox_after_fork(pid_t parent, std::size_t inherited_sites) {
  std::construct_at(&sender)->with(
      [&](Sender& own) { own = {.parent = parent, .inherited_sites = static_cast<std::uint32_t>(inherited_sites)}; });
}

}  // namespace memprobe::guard
