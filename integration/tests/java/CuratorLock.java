import java.io.BufferedReader;
import java.io.InputStreamReader;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryOneTime;

/** Given an address and a path, takes and releases Curator's mutex in turn, once per line of input. */
public class CuratorLock {
    public static void main(String[] arguments) throws Exception {
        try (CuratorFramework curator = CuratorFrameworkFactory.newClient(arguments[0], new RetryOneTime(100))) {
            curator.start();
            InterProcessMutex mutex = new InterProcessMutex(curator, arguments[1]);
            BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
            while (input.readLine() != null) {
                if (mutex.isOwnedByCurrentThread()) {
                    mutex.release();
                } else {
                    mutex.acquire();
                    System.out.println("granted");
                }
            }
        }
    }
}
