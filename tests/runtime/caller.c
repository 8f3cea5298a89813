// A user's program: caller THREADS < x > y, where y = second(first(x)), from two exports.
// Several threads each make contexts of their own, and must all get the same result.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "first.h"
#include "second.h"

enum { CALLERS = 3, CALLS = 40 };
static int threads;
static float x[1 + first_x_size], y[CALLERS][second_y_size];

static void check(int status, const char *describe(int)) {
  if (status) fprintf(stderr, "%s\n", describe(status)), _Exit(3);
}

static void *call(void *result) {
  first_ctx *first;
  second_ctx *second;
  check(first_create(&first, threads), first_error);
  check(second_create(&second, threads), second_error);
  float *between = malloc(first_y_size * sizeof(float));
  for (int i = 0; i < CALLS; i++) {
    check(first_run(first, x + 1, between), first_error);
    check(second_run(second, between, result), second_error);
  }
  if (!first_run(first, NULL, between) || !first_run(NULL, x, between) || !first_create(NULL, 1)) abort();
  free(between);
  first_destroy(first);
  second_destroy(second);
  first_destroy(NULL);
  return NULL;
}

int main(int argc, char **argv) {
  threads = atoi(argv[argc - 1]);
  if (fread(x + 1, sizeof(float), first_x_size, stdin) != first_x_size) return 1;
  pthread_t callers[CALLERS];
  call(y[0]);
  for (int i = 1; i < CALLERS; i++) pthread_create(&callers[i], NULL, call, y[i]);
  for (int i = 1; i < CALLERS; i++)
    if (pthread_join(callers[i], NULL) || memcmp(y[i], y[0], sizeof y[0])) return 2;
  return !fwrite(y[0], sizeof y[0], 1, stdout);
}
