; LLVM's vectorisers skip a function that has this attribute, and inlining hands it to the caller.
; Triton has no other way to set it.
define i32 @pallas_ops_unvectorised() alwaysinline noimplicitfloat {
  ret i32 0
}
