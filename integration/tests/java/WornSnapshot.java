import java.io.File;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.ZooDefs.Ids;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/** Writes a data folder in which /locks/worn has given out the given count of sequence numbers. */
public class WornSnapshot {
    public static void main(String[] arguments) throws Exception {
        DataTree tree = new DataTree();
        tree.createNode("/locks", new byte[0], Ids.OPEN_ACL_UNSAFE, 0, -1, 1, 0);
        tree.createNode("/locks/worn", new byte[0], Ids.OPEN_ACL_UNSAFE, 0, -1, 2, 0);
        tree.setCversionPzxid("/locks/worn", Integer.parseInt(arguments[1]), 2);
        tree.lastProcessedZxid = 1_000_000;
        File folder = new File(arguments[0]);
        new FileTxnSnapLog(folder, folder).save(tree, new ConcurrentHashMap<>(), true);
    }
}
