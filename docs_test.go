//go:build unix

package reactor_test

import (
	"bufio"
	"crypto/x509"
	"encoding/pem"
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"go/types"
	"go/version"
	"net"
	"os"
	"os/exec"
	"path"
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
		name := filepath.Join(t.TempDir(), "block.go")
		ok(t, os.WriteFile(name, []byte(block[1]), 0o600))
		if out, err := exec.Command("go", "vet", name).CombinedOutput(); err != nil {
			t.Errorf("%v: %s\n%s", err, out, block[1])
		}
	}
}

func TestTheRecipesInTheDocsAreThoseThatTheExamplesRun(t *testing.T) {
	recipes := regexp.MustCompile("(?s)package recipe\n.*?\n\\)\n(.*?)```").FindAllStringSubmatch(readAll("docs/broadcast.md"), -1)
	equal(t, len(recipes), 3)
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

// noImports lets the package's own names be resolved without reading any other.
type noImports struct{}

func (noImports) Import(name string) (*types.Package, error) {
	p := types.NewPackage(name, path.Base(name))
	p.MarkComplete()
	return p, nil
}

func TestAFileUsesOnlyItsOwnLayerAndThoseBelowIt(t *testing.T) {
	const anyLayer = -1
	layers := make(map[string]int)
	for _, row := range regexp.MustCompile(`(?m)^\| (\d|any) \| ([^|]+) \|`).FindAllStringSubmatch(readAll("docs/design.md"), -1) {
		layer, err := strconv.Atoi(row[1])
		if err != nil {
			layer = anyLayer
		}
		for pattern := range strings.SplitSeq(row[2], ", ") {
			names := must(filepath.Glob(strings.Trim(pattern, "`")))
			if len(names) == 0 {
				t.Errorf("there is no %s", pattern)
			}
			for _, name := range names {
				layers[name] = layer
			}
		}
	}
	parts := regexp.MustCompile("(?m)^\\| `(\\w+)` \\| `(\\w+\\.go)` \\|").FindAllStringSubmatch(readAll("docs/design.md"), -1)
	atLeast(t, len(parts), 1)
	for _, tags := range [][]string{nil, {"reactor_poll", "reactor_faults"}} {
		target, fset, info := build.Default, token.NewFileSet(), &types.Info{Uses: make(map[*ast.Ident]types.Object)}
		target.BuildTags = tags
		var files []*ast.File
		for _, name := range must(target.ImportDir(".", 0)).GoFiles {
			if _, listed := layers[name]; !listed {
				t.Errorf("%s is in no layer", name)
			}
			files = append(files, must(parser.ParseFile(fset, name, nil, 0)))
		}
		pkg, _ := (&types.Config{Importer: noImports{}, Error: func(error) {}}).Check("reactor", fset, files, info)
		atLeast(t, len(info.Uses), 5000)
		partOf := make(map[types.Object]string) // for each field of a part, the name of its type
		for _, row := range parts {
			part := pkg.Scope().Lookup(row[1])
			if part == nil || fset.Position(part.Pos()).Filename != row[2] {
				t.Fatalf("%s declares no %s", row[2], row[1])
			}
			for field := range part.Type().Underlying().(*types.Struct).Fields() {
				partOf[field] = part.Name()
			}
		}
		for use, object := range info.Uses {
			from, to := fset.Position(use.Pos()), fset.Position(object.Pos()).Filename
			if layers[from.Filename] != anyLayer && layers[to] > layers[from.Filename] {
				t.Errorf("%v uses %s, of %s", from, use.Name, to)
			}
			if part, private := partOf[object]; private && from.Filename != to {
				t.Errorf("%v touches %s.%s, which only %s may", from, part, use.Name, to)
			}
		}
	}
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
