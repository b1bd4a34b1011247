package interop

import (
	"os"
	"os/exec"
	"testing"
)

// program returns the path of another project's program, which may be missing except in CI.
func program(t *testing.T, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil && os.Getenv("CI") == "true" {
		t.Fatalf("CI needs %s: %v", name, err)
	} else if err != nil {
		t.Skipf("%s is not installed", name)
	}
	return path
}
