// MEASURE(code) runs code twice: to prepare it and warm the simulated caches, then counted. Use it once.
// The marks are no-ops that trace_plugin.c watches for; the branch ends qemu's translation block.
#define MARK(n) __asm__ volatile("hint #" #n "\n b 1f\n1:" ::: "memory")
#define MEASURE(code) \
  do {                \
    MARK(125);        \
    code;             \
    MARK(126);        \
    code;             \
    MARK(127);        \
  } while (0)
