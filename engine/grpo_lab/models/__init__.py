import logging

# PEFT imports bitsandbytes in every run. On some CPUs it then warns that it lacks a kernel for repacked 4-bit
# layers, which no run uses: see `quantization.keep_trainable`.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))
