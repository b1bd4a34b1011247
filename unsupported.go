//go:build !(unix && !aix && !solaris)

package reactor

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"time"
)

// There is no poller here. New and NewLoop fail, so the rest is never called.

var errWouldBlock, errRefused = errors.New("would block"), errors.New("refused")

const optionsAreInherited, faultsEnabled = false, false

type poller struct{}

func newPoller(sleepFunc, bool) (*poller, error)        { return nil, errors.ErrUnsupported }
func (*poller) update(int, token, Events, Events) error { return errors.ErrUnsupported }
func (*poller) wait() ([]event, error)                  { return nil, errors.ErrUnsupported }
func (*poller) wake()                                   {}
func (*poller) yield()                                  {}
func (*poller) close()                                  {}

func dup(int) (int, error)                  { return 0, errors.ErrUnsupported }
func pread(int, []byte, int64) (int, error) { return 0, errors.ErrUnsupported }
func closeFD(int)                           {}

func (socket) recv([]byte) (int, error)                       { return 0, errors.ErrUnsupported }
func (socket) send([]byte) (int, error)                       { return 0, errors.ErrUnsupported }
func (socket) sendVector([][]byte) (int, error)               { return 0, errors.ErrUnsupported }
func (socket) sendFront(*outbox) (_, _ int, _ error)          { return 0, 0, errors.ErrUnsupported }
func (socket) recvBatch([]datagram, *batchSpace) (int, error) { return 0, errors.ErrUnsupported }
func (socket) sendBatch([]datagram, bool) (int, error)        { return 0, errors.ErrUnsupported }
func (socket) accept(bool) (socket, net.Addr, error)          { return noSocket, nil, errors.ErrUnsupported }
func (socket) prepareStream() error                           { return errors.ErrUnsupported }
func (socket) closeQuickly()                                  {}
func (socket) closeRead() error                               { return errors.ErrUnsupported }
func (socket) closeWrite() error                              { return errors.ErrUnsupported }
func (socket) failure() error                                 { return errors.ErrUnsupported }
func (socket) setBacklog(int) error                           { return errors.ErrUnsupported }
func (socket) setReusePort() error                            { return errors.ErrUnsupported }
func (socket) setNoDelay(bool) error                          { return errors.ErrUnsupported }
func (socket) setKeepAlive(time.Duration) error               { return errors.ErrUnsupported }
func (socket) localAddr() net.Addr                            { return nil }
func (socket) resetOnClose(bool)                              {}
func (socket) tcpOptions() int                                { return 0 }
func (socket) setTCPOptions(int)                              {}
func (socket) unacked() (int, bool)                           { return 0, false }
func (socket) finIsAcknowledged() bool                        { return true }
func (socket) setUnsentLimit(int)                             {}
func (socket) discardNotices() bool                           { return false }

func newSocketPair() (files [2]*os.File, sockets [2]socket, err error) {
	return files, sockets, errors.ErrUnsupported
}

func startConnecting(netip.AddrPort, func(socket) error) (socket, error) {
	return noSocket, errors.ErrUnsupported
}
func (socket) connected() (_, _ net.Addr, _ error) { return nil, nil, errors.ErrUnsupported }

type batchSpace struct{}

func (socket) askDestinations(bool) error { return nil }

func threadID() int { return 0 }

func (socket) silence() (_, _ time.Duration, known bool) { return 0, 0, false }

func lacksDescriptors(error) bool { return false }

type pipe struct{}

const pipeSize = 0

func (socket) takesSplices() bool { return false }

func (*pipe) fill(socket, int, bool) (int, error)      { return 0, nil }
func (*pipe) emptyInto(socket, int, bool) (int, error) { return 0, errors.ErrUnsupported }
func (*pipe) read([]byte) ([]byte, error)              { return nil, errors.ErrUnsupported }
func (*pipe) close()                                   {}
