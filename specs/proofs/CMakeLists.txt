pkg_check_modules(z3 REQUIRED IMPORTED_TARGET z3)
ckpt_test(proof_test SOURCES proof_test.cpp LIBRARIES ckpt_format PkgConfig::z3)
