# shellcheck shell=bash
# Made by `memprobe manual bash`.
_memprobe() {
  local current=${COMP_WORDS[COMP_CWORD]} option=${COMP_WORDS[COMP_CWORD - 1]} command='' word listed='' files=0
  local commands='align leak topk roialign pin op run fit hunt selftest inspect check ops compare report prepare manual' words='--help --device --torch --load --import --sanitizer --format --json --output --sweep --shrink --keep --repro --expect --ignore --strict --seed --threads --jobs --timeout --max-memory'
  for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    [[ -z $command && " $commands " == *" $word "* ]] && command=$word
  done
  [[ $current == = ]] && current=''
  [[ $option == = ]] && option=${COMP_WORDS[COMP_CWORD - 2]}
  case $command:$option in
    align:--size) words='' files=0 ;;
    align:--alignment) words='' files=0 ;;
    align:--allocator) words='malloc calloc realloc new aligned_alloc posix_memalign aligned_new mmap torch executorch device pitched stream_ordered page_locked' files=0 ;;
    align:--executorch) words='' files=1 ;;
    align:--loader) words='file mmap' files=0 ;;
    align:--malloc) words='jemalloc tcmalloc mimalloc' files=1 ;;
    align:--samples) words='' files=0 ;;
    align:--file) words='' files=1 ;;
    align:--offset) words='' files=0 ;;
    leak:--shape) words='' files=0 ;;
    leak:--nnz) words='' files=0 ;;
    leak:--dtype) words='f16 bf16 f32 f64 f8e4m3fn f8e5m2 f8e4m3fnuz f8e5m2fnuz f8e8m0fnu c32 c64 c128 i8 u8 i16 u16 i32 u32 i64 u64 bool qu8 qi8 qi32' files=0 ;;
    leak:--layout) words='contiguous transposed strided offset expanded channels_last sparse csr' files=0 ;;
    leak:--alpha) words='' files=0 ;;
    leak:--iterations) words='' files=0 ;;
    leak:--tolerance) words='' files=0 ;;
    topk:--shape) words='' files=0 ;;
    topk:--k) words='' files=0 ;;
    topk:--dim) words='' files=0 ;;
    topk:--dtype) words='f16 bf16 f32 f64 f8e4m3fn f8e5m2 f8e4m3fnuz f8e5m2fnuz f8e8m0fnu c32 c64 c128 i8 u8 i16 u16 i32 u32 i64 u64 bool qu8 qi8 qi32' files=0 ;;
    topk:--layout) words='contiguous transposed strided offset expanded channels_last sparse csr' files=0 ;;
    topk:--values) words='random equal ascending descending nan inf' files=0 ;;
    roialign:--shape) words='' files=0 ;;
    roialign:--rois) words='' files=0 ;;
    roialign:--box) words='' files=0 ;;
    roialign:--output-size) words='' files=0 ;;
    roialign:--dtype) words='f16 bf16 f32 f64 f8e4m3fn f8e5m2 f8e4m3fnuz f8e5m2fnuz f8e8m0fnu c32 c64 c128 i8 u8 i16 u16 i32 u32 i64 u64 bool qu8 qi8 qi32' files=0 ;;
    roialign:--layout) words='contiguous transposed strided offset expanded channels_last sparse csr' files=0 ;;
    roialign:--box-layout) words='contiguous transposed strided offset' files=0 ;;
    roialign:--spatial-scale) words='' files=0 ;;
    roialign:--sampling-ratio) words='' files=0 ;;
    pin:--size) words='' files=0 ;;
    pin:--batch) words='' files=0 ;;
    pin:--pin-fn) words='' files=0 ;;
    run:--guard) words='tensors extensions all' files=0 ;;
    run:--side) words='end start random both' files=0 ;;
    run:--overhead) words='' files=0 ;;
    run:--budget) words='' files=0 ;;
    run:--job-budget) words='' files=0 ;;
    run:--source) words='' files=0 ;;
    run:--every) words='' files=0 ;;
    run:--pytest) words='faults memory' files=0 ;;
    run:--tolerance) words='' files=0 ;;
    run:--record) words='' files=0 ;;
    run:--baseline) words='' files=1 ;;
    fit:--gpu) words='' files=0 ;;
    fit:--gpus) words='' files=0 ;;
    fit:--steps) words='' files=0 ;;
    fit:--allow-write) words='' files=1 ;;
    hunt:--cases) words='' files=0 ;;
    hunt:--minutes) words='' files=0 ;;
    hunt:--shard) words='' files=0 ;;
    hunt:--from) words='' files=0 ;;
    hunt:--baseline) words='' files=1 ;;
    inspect:--watch) words='' files=0 ;;
    inspect:--tolerance) words='' files=0 ;;
    inspect:--baseline) words='' files=1 ;;
    check:--level) words='quick standard deep' files=0 ;;
    check:--require) words='torch cuda' files=0 ;;
    check:--only) words='' files=0 ;;
    check:--baseline) words='' files=1 ;;
    compare:--baseline) words='' files=1 ;;
    compare:--hosts) words='' files=0 ;;
    *:--device) words='cpu cuda xpu all' files=0 ;;
    *:--torch) words='' files=1 ;;
    *:--load) words='' files=1 ;;
    *:--import) words='' files=0 ;;
    *:--sanitizer) words='auto guard valgrind asan compute-sanitizer none' files=0 ;;
    *:--format) words='text json jsonl junit prometheus html pprof' files=0 ;;
    *:--output) words='' files=1 ;;
    *:--sweep) words='' files=0 ;;
    *:--keep) words='' files=0 ;;
    *:--repro) words='' files=1 ;;
    *:--expect) words='misaligned out-of-bounds-read out-of-bounds-write use-after-free invalid-free uninitialized input-modified wrong-result leak not-pinned structure-changed race device-error crash hang fragmentation unexpected copy-on-write over-budget peak-growth rejected' files=0 ;;
    *:--ignore) words='misaligned out-of-bounds-read out-of-bounds-write use-after-free invalid-free uninitialized input-modified wrong-result leak not-pinned structure-changed race device-error crash hang fragmentation unexpected copy-on-write over-budget peak-growth out-of-memory' files=0 ;;
    *:--seed) words='' files=0 ;;
    *:--threads) words='' files=0 ;;
    *:--jobs) words='' files=0 ;;
    *:--timeout) words='' files=0 ;;
    *:--max-memory) words='' files=0 ;;
    align:*) words+=' --size --alignment --allocator --executorch --loader --malloc --samples --file --offset' files=0 ;;
    leak:*) words+=' --shape --nnz --dtype --layout --alpha --uncoalesced --in-place --iterations --tolerance' files=1 ;;
    topk:*) words+=' --shape --k --dim --dtype --layout --values --smallest --unsorted' files=0 ;;
    roialign:*) words+=' --shape --rois --box --output-size --dtype --layout --box-layout --spatial-scale --sampling-ratio --aligned --backward' files=0 ;;
    pin:*) words+=' --size --batch --pin-fn' files=0 ;;
    op:*) words+=' --backward --equivalent' files=1 ;;
    run:*) words+=' --guard --side --overhead --unset --leaks --peak --budget --job-budget --source --every --pytest --tolerance --record --baseline' files=1 ;;
    fit:*) words+=' --gpu --gpus --steps --allow-write --allow-network' files=1 ;;
    hunt:*) words+=' --cases --minutes --shard --from --baseline' files=1 ;;
    selftest:*) words+=' --quick' files=0 ;;
    inspect:*) words+=' --watch --tolerance --baseline --no-children' files=1 ;;
    check:*) words+=' --level --require --list --only --baseline' files=1 ;;
    ops:*) words+=' ' files=1 ;;
    compare:*) words+=' --baseline --hosts' files=1 ;;
    report:*) words+=' ' files=1 ;;
    prepare:*) words+=' ' files=0 ;;
    manual:*) words+=' ' files=1 ;;
    *) words+=" --version $commands" ;;
  esac
  [[ $current == *,* ]] && listed=${current%,*},
  [[ $words == --help* && -n $command && $current != -* ]] && ((files)) && words=''
  mapfile -t COMPREPLY < <(compgen -P "$listed" -W "$words" -- "${current##*,}"; ((files)) && compgen -f -- "$current")
  ((files)) && compopt -o filenames 2>/dev/null
  return 0
}
complete -F _memprobe memprobe
