#include "common/protocol/wire.h"

#include "common/protocol/packing.h"

namespace memprobe {

MEMPROBE_MEMBERS(Number, real, imag, exact)
MEMPROBE_MEMBERS(TensorFile, path, key, offset, strides, swapped, keeps_strides)
MEMPROBE_MEMBERS(TensorSpec, dtype, shape, layout, fill, values, scale, zero_point, nnz, coalesced, file, strides,
                 offset, on_cpu)
MEMPROBE_MEMBERS(Parameter, name, type, fixed_length, has_default, written, keyword_only)
MEMPROBE_MEMBERS(Schema, name, text, arguments, returns)
MEMPROBE_MEMBERS(Value, kind, number, text, tensor, items, step, output)
MEMPROBE_MEMBERS(Call, schema, values)
MEMPROBE_MEMBERS(Extension, path, from_user, instrumented, registers_kernels)
MEMPROBE_MEMBERS(Library, path, global)
MEMPROBE_MEMBERS(WorkerSetup, libraries, torch_version, adapter, extensions, threads, watch, gpu, guard_bands,
                 copies_are_watched, forks, back_end)
MEMPROBE_MEMBERS(AlignRequest, allocator, size, alignment, samples, file, offset, loader)
MEMPROBE_MEMBERS(LockRequest, size, method)
MEMPROBE_MEMBERS(ProofRequest, tool, serial)
MEMPROBE_MEMBERS(DescribeRequest, name)
MEMPROBE_MEMBERS(TopkCheck, k, dim, largest, sorted)
MEMPROBE_MEMBERS(RoiAlignCheck, shape, height, width, scale, ratio, aligned, backward, zero_point, box_scale, box_zero)
MEMPROBE_MEMBERS(OutputIndex, step, output)
MEMPROBE_MEMBERS(Program, calls, seed, max_memory, backward, without_gradient, plain)
MEMPROBE_MEMBERS(OperatorRequest, program, topk, roi_align, may_be_unset, alignment, vary_padding, trace, squeeze,
                 spared, plain, describes_outputs, on_cpu, may_differ, follow_ties)
MEMPROBE_MEMBERS(LeakRequest, program, iterations, tolerance, budget, limit)
MEMPROBE_MEMBERS(Ready, malloc_library)
MEMPROBE_MEMBERS(Trouble, obstacle, reason)
MEMPROBE_MEMBERS(ChildStarted, pid)
MEMPROBE_MEMBERS(ChildEnded, wait_status)
MEMPROBE_MEMBERS(NamedBlock, serial, name, role, element_bytes, step, size_bytes)
MEMPROBE_MEMBERS(StepStarted, step)
MEMPROBE_MEMBERS(AlignEvidence, samples, misaligned, min_alignment, overrun, first_wrong_byte, refusal, unsupported,
                 outside_block, gives_handles, blocks_overlap)
MEMPROBE_MEMBERS(CopyEvidence, copies, refused, refusal, wrong_copy, first_wrong_byte, wrote_beside)
MEMPROBE_MEMBERS(GpuInfo, index, name, uuid, memory, driver, driver_cuda)
MEMPROBE_MEMBERS(GpuList, gpus)
MEMPROBE_MEMBERS(GpuPinEvidence, refusal, pinned, still_pinned, first_wrong_byte)
MEMPROBE_MEMBERS(LockEvidence, rounded, locked, resident, still_locked, limit, error)
MEMPROBE_MEMBERS(ListedOperator, schema, backends, from_user)
MEMPROBE_MEMBERS(Description, schema, known_names, user_operators, idle_libraries, operators)
MEMPROBE_MEMBERS(Thrown, message, out_of_memory, not_implemented)
MEMPROBE_MEMBERS(BufferDamage, name, size, offset, elements, total_elements, never_written, step)
MEMPROBE_MEMBERS(Mismatch, buffer, what, values)
MEMPROBE_MEMBERS(Overlap, output, input)
MEMPROBE_MEMBERS(BatchView, kind, type, type_id, key, content, pinned, attribute, own_pin, children)
MEMPROBE_MEMBERS(BatchEvidence, before, after, thrown, really_pinned)
MEMPROBE_MEMBERS(OperatorEvidence, thrown, device_error, overrun, modified, unset, padding_read, overlap, mismatch,
                 fill_decides, placement_decides, nondeterministic, opaque, guarded, canary, reused, refused, slack,
                 seconds, needs_fresh, without_gradient, not_compared, returned, overrun_outputs, without_bands,
                 fallbacks, not_compared_with_cpu, has_ties, results_are_on_host, cpu_takes_it)
MEMPROBE_MEMBERS(Span, low, high)
MEMPROBE_MEMBERS(Series, spans, calls_per_span)
MEMPROBE_MEMBERS(LeakSite, stack, argument, bytes, blocks, tensor)
MEMPROBE_MEMBERS(DeviceLeakEvidence, allocated, cached, driver, ours, has_driver, counts_storages)
MEMPROBE_MEMBERS(LeakEvidence, device_error, device, calls, throwing, thrown, heap, mapped, descriptors, threads, rss,
                 sites, retained, newest, refused, fallbacks)

std::string encode(const WorkerSetup& setup) { return to_bytes(setup); }
std::string encode(const Request& request) { return to_bytes(request); }
std::string encode(const Message& message) { return to_bytes(message); }

WorkerSetup decode_setup(std::string_view bytes) { return from_bytes<WorkerSetup>(bytes); }
Request decode_request(std::string_view bytes) { return from_bytes<Request>(bytes); }
Message decode_message(std::string_view bytes) { return from_bytes<Message>(bytes); }

}  // namespace memprobe
