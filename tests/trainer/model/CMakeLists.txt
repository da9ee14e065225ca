ckpt_test(
  model_test
  SOURCES config_test.cpp llmc_test.cpp transformer_test.cpp
  LIBRARIES ckpt_model ckpt_kernel_test_support)
