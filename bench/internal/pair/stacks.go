package pair

// stack names a contender, so that a job can carry it to a child.
type stack string

const (
	// These three are managed connections. Their clients send from OnMessage, from a
	// goroutine that awaits each echo, and from one that calls Poll before it does.
	callbacks stack = "callbacks"
	requests  stack = "requests"
	polled    stack = "polled"

	// These are callbacks too, beside a second connection whose handler is quick or sometimes
	// blocks.
	quickNeighbour    stack = "quick neighbour"
	blockingNeighbour stack = "blocking neighbour"

	stream    stack = "stream"
	datagrams stack = "datagrams"

	overTCP         stack = "net"
	overUnix        stack = "unix"
	overRdmanet     stack = "rdmanet"
	gnetOverTCP     stack = "gnet"
	grpcOverTCP     stack = "grpc"
	grpcOverRdmanet stack = "grpc over rdmanet"
	httpOverTCP     stack = "http"
	httpOverRdmanet stack = "http over rdmanet"

	// These move large blocks.
	blocksOverTCP     stack = "blocks over net"
	blocksOverRdmanet stack = "blocks over rdmanet"
	sends             stack = "sends"
	reads             stack = "reads"
	writes            stack = "writes"
	largeBatches      stack = "large batches"

	// These write large blocks as net.Buffers.
	piecesOverTCP     stack = "pieces over net"
	piecesOverRdmanet stack = "pieces over rdmanet"

	// Each of these does one of rdmaloop's operations, or the same work over plain TCP.
	batches         stack = "batches"
	batchesOverTCP  stack = "batches over net"
	atomics         stack = "atomics"
	atomicsOverTCP  stack = "atomics over net"
	connects        stack = "connects"
	connectsOverTCP stack = "connects over net"

	// These use package rpc.
	calls       stack = "calls"
	inlineCalls stack = "inline calls"
	fetches     stack = "fetches"
	// These fetch beside a far larger fetch, which shares their client or has another.
	fetchesBesideLarge      stack = "fetches beside large"
	fetchesBesideLargeApart stack = "fetches beside large, apart"
)

func (j job) contender() contender {
	switch j.Stack {
	case callbacks, requests, polled:
		return managed{job: j}
	case quickNeighbour, blockingNeighbour:
		return withNeighbour{job: j}
	case stream:
		return &oneWay{job: j}
	case datagrams:
		return endpoints{job: j}
	case overTCP:
		return tcpStack
	case overUnix:
		return unixStack
	case overRdmanet:
		return j.rdmanetStack()
	case gnetOverTCP:
		return gnetStack{}
	case grpcOverTCP:
		return grpcStack{transport: tcpStack}
	case grpcOverRdmanet:
		return grpcStack{transport: j.rdmanetStack()}
	case httpOverTCP:
		return httpStack{transport: tcpStack}
	case httpOverRdmanet:
		return httpStack{transport: j.rdmanetStack()}
	case blocksOverTCP:
		return largeWrites{job: j, transport: tcpStack, write: writeWhole}
	case blocksOverRdmanet:
		return largeWrites{job: j, transport: j.rdmanetStack(), write: writeWhole}
	case piecesOverTCP:
		return largeWrites{job: j, transport: tcpStack, write: new(pieceWriter).write}
	case piecesOverRdmanet:
		return largeWrites{job: j, transport: j.rdmanetStack(), write: new(pieceWriter).write}
	case sends:
		return largeMessages{job: j}
	case reads, writes:
		return oneSided{job: j}
	case batches:
		return batchReads{job: j}
	case batchesOverTCP:
		return batchRequests{}
	case atomics:
		return atomicAdds{job: j}
	case atomicsOverTCP:
		return addRequests{}
	case connects:
		return managedConnects{job: j}
	case connectsOverTCP:
		return tcpConnects{}
	case calls, inlineCalls:
		return rpcCalls{job: j}
	case fetches, fetchesBesideLarge, fetchesBesideLargeApart:
		return rpcFetches{job: j}
	case largeBatches:
		return largeBatchReads{job: j}
	default:
		panic("there is no stack " + j.Stack)
	}
}
