#pragma once

#include "supervisor/verdict/case.h"

namespace memprobe {

struct PinOptions {
  std::vector<std::int64_t> sizes;
  std::vector<BatchNode> batches;
  std::string function;
};

std::vector<Case> plan_pin(const PinOptions& options, const Settings& settings);
Case batch_case(const BatchNode& batch, const std::string& function);

/// Fails unless the kernel counted every page as locked, and none once it was unlocked.
void judge_lock(const LockEvidence& seen, Result& result);

/// Fails unless the driver calls the memory page-locked, and a round trip to the device through it keeps its bytes.
void judge_gpu_pin(const LockRequest& asked, const GpuPinEvidence& seen, Result& result);

/// Fails unless every container kept its type, fields and order, and every tensor was pinned.
void judge_batch(const BatchEvidence& seen, Result& result);

}  // namespace memprobe
