// A qemu plugin that records the counted run of mark.h, in three files of the working directory:
//   blocks  for each basic block: the low half of its address, its length and its instructions (all uint32)
//   trace   the blocks' numbers, in the order they ran (uint32)
//   misses  L1 and L2 misses of the simulated caches (text)
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

// Debian ships no header for the plugin interface.
int qemu_plugin_version = QEMU_VERSION >= 900 ? 2 : 1;
size_t qemu_plugin_tb_n_insns(void *block);
uint64_t qemu_plugin_tb_vaddr(void *block);
void *qemu_plugin_tb_get_insn(void *block, size_t index);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void *callback);
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void *callback, int flags, void *data);
void qemu_plugin_register_vcpu_insn_exec_cb(void *insn, void *callback, int flags, void *data);
void qemu_plugin_register_vcpu_mem_cb(void *insn, void *callback, int flags, int kinds, void *data);
#if QEMU_VERSION >= 901
size_t qemu_plugin_insn_data(void *insn, void *into, size_t bytes);
static void read_word(void *insn, uint32_t *word) { qemu_plugin_insn_data(insn, word, sizeof *word); }
#else
const uint32_t *qemu_plugin_insn_data(void *insn);
static void read_word(void *insn, uint32_t *word) { *word = *qemu_plugin_insn_data(insn); }
#endif

enum { LINE_BITS = 6, L1_SETS = 128, L1_WAYS = 4, L2_SETS = 1024, L2_WAYS = 8 };  // 32 KiB and 512 KiB
enum { LOADS_AND_STORES = 3, HINT = 0xD503201F };

typedef struct {
  int32_t number;  // -1 until it first runs
  uint32_t address, length, words[];
} Block;

static enum { WARMING = 125, COUNTING, IDLE } phase = IDLE;
static uint64_t l1[L1_SETS][L1_WAYS], l2[L2_SETS][L2_WAYS], l1_misses, l2_misses;
static FILE *blocks, *trace, *misses;

// Moves the line to the front of its set, from whose back the least recently used one falls.
static inline int missed(uint64_t *set, int ways, uint64_t line) {
  uint64_t moving = line;
  for (int way = 0; way < ways; way++) {
    uint64_t held = set[way];
    set[way] = moving;
    if (held == line) return 0;
    moving = held;
  }
  return 1;
}

static void on_memory(unsigned cpu, uint32_t info, uint64_t address, void *unused) {
  uint64_t line = address >> LINE_BITS;
  if (phase == IDLE || !missed(l1[line % L1_SETS], L1_WAYS, line)) return;
  l1_misses++;
  l2_misses += missed(l2[line % L2_SETS], L2_WAYS, line);
}

static void on_block(unsigned cpu, Block *block) {
  static int32_t seen;
  if (phase != COUNTING) return;
  if (block->number < 0) {
    block->number = seen++;
    fwrite(&block->address, sizeof(uint32_t), 2 + block->length, blocks);
  }
  fwrite_unlocked(&block->number, sizeof block->number, 1, trace);
}

static void on_mark(unsigned cpu, void *mark) {
  phase = (long)mark;
  if (phase == COUNTING) l1_misses = l2_misses = 0;
  if (phase != IDLE) return;
  fprintf(misses, "%lu %lu", l1_misses, l2_misses);
  fflush(NULL);
}

static void on_translate(uint64_t id, void *translated) {
  size_t length = qemu_plugin_tb_n_insns(translated);
  Block *block = malloc(sizeof(Block) + length * sizeof(uint32_t));
  *block = (Block){-1, qemu_plugin_tb_vaddr(translated), length};
  for (size_t i = 0; i < length; i++) {
    void *insn = qemu_plugin_tb_get_insn(translated, i);
    read_word(insn, &block->words[i]);
    long hint = block->words[i] >> 5 & 127;
    if (block->words[i] == (HINT | hint << 5) && hint >= WARMING)
      qemu_plugin_register_vcpu_insn_exec_cb(insn, on_mark, 0, (void *)hint);
    qemu_plugin_register_vcpu_mem_cb(insn, on_memory, 0, LOADS_AND_STORES, NULL);
  }
  qemu_plugin_register_vcpu_tb_exec_cb(translated, on_block, 0, block);
}

int qemu_plugin_install(uint64_t id, void *info, int argc, char **argv) {
  blocks = fopen("blocks", "w"), trace = fopen("trace", "w"), misses = fopen("misses", "w");
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translate);
  return !(blocks && trace && misses);
}
