//go:build unix

package reactor_test

import (
	"go/version"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func readAll(patterns ...string) string {
	var all strings.Builder
	for _, pattern := range patterns {
		for _, name := range must(filepath.Glob(pattern)) {
			all.Write(must(os.ReadFile(name)))
		}
	}
	return all.String()
}

func TestCodeInTheDocsCompiles(t *testing.T) {
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(readAll("README.md", "docs/*.md"), -1)
	atLeast(t, len(blocks), 1)
	for _, block := range blocks {
		name := filepath.Join(t.TempDir(), "block.go")
		ok(t, os.WriteFile(name, []byte(block[1]), 0o600))
		if out, err := exec.Command("go", "vet", name).CombinedOutput(); err != nil {
			t.Errorf("%v: %s\n%s", err, out, block[1])
		}
	}
}

func TestTheDocsNameOnlyTestsThatExist(t *testing.T) {
	tests := readAll("*_test.go")
	names := regexp.MustCompile(`\bTest[A-Z]\w+`).FindAllString(readAll("docs/*.md"), -1)
	atLeast(t, len(names), 1)
	for _, name := range names {
		if !strings.Contains(tests, "func "+name+"(") {
			t.Errorf("there is no %s", name)
		}
	}
}

// Before Go 1.26.2, two key updates in one record deadlock crypto/tls.
func TestTheModuleAndTheReadmeAskForTheSameGo(t *testing.T) {
	asked := regexp.MustCompile(`(?m)^go (\S+)$`).FindStringSubmatch(readAll("go.mod"))[1]
	atLeast(t, version.Compare("go"+asked, "go1.26.2"), 0)
	contains(t, readAll("README.md"), "Go "+asked)
}
