ckpt_test(verify_test SOURCES health_test.cpp LIBRARIES ckpt_verify)
