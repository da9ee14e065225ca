ckpt_folder(kernels ckpt_layout)
target_link_libraries(ckpt_kernels PRIVATE PkgConfig::hwy OpenMP::OpenMP_CXX)
target_compile_options(ckpt_kernels PRIVATE -fno-math-errno)
set_source_files_properties(kernels/targets.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON) # it includes itself

# It calls no kernel, so the Python module can translate names without OpenMP.
ckpt_folder(model/conventions ckpt_format)
ckpt_folder(model ckpt_kernels ckpt_conventions)
target_compile_options(ckpt_model PRIVATE -fno-math-errno -fopenmp-simd)
# clang warns when a sanitizer keeps it from vectorising an `omp simd` loop.
set_source_files_properties(model/torch_normal.cpp PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)

ckpt_folder(text ckpt_format PkgConfig::pcre2 PkgConfig::utf8proc)
ckpt_folder(data ckpt_text ckpt_model)
ckpt_folder(infer ckpt_data ckpt_verify)
ckpt_folder(train ckpt_infer)

# Only Open MPI's header is used here: the library is loaded under mpirun, and not otherwise.
pkg_check_modules(ompi QUIET ompi-c)
if(CKPT_MPI AND ompi_FOUND)
  target_include_directories(ckpt_train SYSTEM PRIVATE ${ompi_INCLUDE_DIRS})
  set_source_files_properties(train/mpi.cpp PROPERTIES COMPILE_DEFINITIONS CKPT_WITH_MPI)
  target_link_libraries(ckpt_train PRIVATE ${CMAKE_DL_LIBS})
endif()
