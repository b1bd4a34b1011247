//go:build unix

package reactor_test

import (
	"bufio"
	"crypto/x509"
	"encoding/pem"
	"go/version"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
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
		if strings.Contains(readAll("docs/frameworks.md"), block[1]) {
			continue // It needs other modules, so interop compiles it.
		}
		name := filepath.Join(t.TempDir(), "block.go")
		ok(t, os.WriteFile(name, []byte(block[1]), 0o600))
		if out, err := exec.Command("go", "vet", name).CombinedOutput(); err != nil {
			t.Errorf("%v: %s\n%s", err, out, block[1])
		}
	}
}

func TestTheRecipesInTheDocsAreThoseThatTheExamplesRun(t *testing.T) {
	recipes := regexp.MustCompile("(?s)package recipe\n.*?\n\\)\n(.*?)```").FindAllStringSubmatch(readAll("docs/broadcast.md"), -1)
	equal(t, len(recipes), 4)
	for _, recipe := range recipes {
		if !strings.Contains(readAll("example_group_test.go"), recipe[1]) {
			t.Errorf("no example has this recipe:%s", recipe[1])
		}
	}
}

func TestTheTestsInTheDocsPass(t *testing.T) {
	dir, args := t.TempDir(), []string{"test", "-v", "-exec=" + os.Getenv(emulator)}
	for i, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(readAll("docs/testing.md"), -1) {
		name := filepath.Join(dir, strconv.Itoa(i)+"_test.go")
		ok(t, os.WriteFile(name, []byte(block[1]), 0o600))
		args = append(args, name)
	}
	out, err := exec.Command("go", args...).CombinedOutput()
	if err != nil || strings.Count(string(out), "--- PASS") != 2 {
		t.Errorf("%v: %s", err, out)
	}
}

func TestTheDocsNameOnlyTestsThatExist(t *testing.T) {
	tests := readAll("*_test.go", "examples/*/*_test.go", "docs/testing.md")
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

func TestTheReadmesFirstListingIsAChatRoomUnderTLS(t *testing.T) {
	listing := regexp.MustCompile("(?s)```go\n(.*?)```").FindStringSubmatch(readAll("README.md"))[1]
	atMost(t, strings.Count(listing, "\n"), 32)
	dir := t.TempDir()
	for name, content := range map[string][]byte{
		"main.go":  []byte(strings.Replace(listing, "127.0.0.1:7443", loopback, 1)),
		"cert.pem": pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate().Certificate[0]}),
		"key.pem":  pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(certificate().PrivateKey))}),
	} {
		ok(t, os.WriteFile(filepath.Join(dir, name), content, 0o600))
	}
	server := exec.Command(filepath.Join(dir, "chat"))
	build := exec.Command("go", "build", "-o", server.Path, filepath.Join(dir, "main.go"))
	build.Env = append(os.Environ(), "GOARCH=") // The test itself may be running under an emulator.
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	server.Dir = dir
	output := bufio.NewReader(must(server.StderrPipe()))
	ok(t, server.Start())
	defer func() { server.Process.Kill(); server.Wait() }()
	words := strings.Fields(must(output.ReadString('\n')))
	addr := must(net.ResolveTCPAddr("tcp", words[len(words)-1]))

	room := &wsServer{t: t, connect: func() peer { return dial(t, addr).secure(clientTLS()) }}
	plain, compressed := room.ask(wsRequest("GET /chat HTTP/1.1")), room.ask(wsRequest("GET /chat HTTP/1.1", wsOffer))
	plain.sendText(prose(KiB))
	equal(t, plain.expectFrame(wsText, prose(KiB)).Deflated, false)
	equal(t, compressed.expectFrame(wsText, prose(KiB)).Deflated, true)
}
