// A stack, and switching to it. ucontext works anywhere, but makes a system call at each switch.
#pragma once

#include <cstdlib>

extern "C" void __asan_unpoison_memory_region(const volatile void*, size_t) __attribute__((weak));

#if defined(__x86_64__)

using Context = void*;  // The stack pointer, with the registers that a call preserves pushed below it.

extern "C" void switch_context(Context* from, Context* to);
asm(R"(
  .pushsection .text
  .hidden switch_context
switch_context:
  .irp register, rbx, rbp, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
  pop %\register
  .endr
  ret
  .popsection
)");

inline void start_context(Context& context, char* stack, size_t size, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + size);
  top[-1] = nullptr;  // As if `entry` had been called.
  top[-2] = reinterpret_cast<void*>(entry);
  context = top - 2 - 6;
}

#else

#include <ucontext.h>

using Context = ucontext_t;

inline void switch_context(Context* from, Context* to) { swapcontext(from, to); }

inline void start_context(Context& context, char* stack, size_t size, void (*entry)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = size;
  makecontext(&context, entry, 0);
}

#endif

class Fiber {
 public:
  // `entry` must `finish`, and then switch away. Whatever ran here before may have been left in the middle.
  void start(void (*entry)()) {
    if (!stack_) stack_ = static_cast<char*>(aligned_alloc(64, kStackBytes));
    if (running_ && __asan_unpoison_memory_region) __asan_unpoison_memory_region(stack_, kStackBytes);
    start_context(own_, stack_, kStackBytes, entry);
    running_ = true;
  }
  Context* context() { return &own_; }
  void finish() { running_ = false; }
  bool running() const { return running_; }

 private:
  static constexpr size_t kStackBytes = 64 << 10;
  Context own_;
  char* stack_ = nullptr;
  bool running_ = false;
};
