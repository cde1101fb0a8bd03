//go:build gc

#include "textflag.h"

TEXT ·fetch(SB), NOSPLIT, $0-16
	MOVQ start+0(FP), AX
	MOVQ lines+8(FP), CX

next:
	PREFETCHT0 (AX)
	ADDQ       $64, AX
	DECQ       CX
	JG         next
	RET
