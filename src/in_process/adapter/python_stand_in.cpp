// An empty library that goes by the name libtorch_python.so. torchvision's wheels link the real one without calling
// it, and the real one cannot be loaded without a libpython, which many Python installs do not have.
