# memprobe compiles the adapter itself, once for each LibTorch that it meets.
memprobe_share(adapter adapter.cpp bands.cpp device.cpp device_bytes.cpp executorch.cpp gradients.cpp operators.cpp
  tensors.cpp value.h)
memprobe_share(memprobe ${PROJECT_SOURCE_DIR}/include/memprobe/adapter.h ${PROJECT_SOURCE_DIR}/include/memprobe/loader.h)

add_library(memprobe-python-stand-in MODULE python_stand_in.cpp)
target_link_options(memprobe-python-stand-in PRIVATE LINKER:-soname,libtorch_python.so LINKER:--as-needed)
memprobe_helper(memprobe-python-stand-in)
