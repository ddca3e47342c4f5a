#pragma once

// Tells the lines whose nodes a backward pass has run. no_grad around one of those would break the training.

namespace memprobe::guard {

void note_line_of_node(const void* node);
void note_node_that_runs(const void* node);

}  // namespace memprobe::guard
