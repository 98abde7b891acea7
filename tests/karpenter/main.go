// Command karpenter runs Karpenter's own controllers against the sandbox's account.
//
// It reads KUBECONFIG, AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID and CLUSTER_NAME, and Karpenter's own settings.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/go-logr/logr/funcr"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/utils/clock"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	karpv1 "sigs.k8s.io/karpenter/pkg/apis/v1"
	"sigs.k8s.io/karpenter/pkg/controllers"
	"sigs.k8s.io/karpenter/pkg/controllers/nodeoverlay"
	"sigs.k8s.io/karpenter/pkg/controllers/state"
	"sigs.k8s.io/karpenter/pkg/events"
	"sigs.k8s.io/karpenter/pkg/operator/injection"
	"sigs.k8s.io/karpenter/pkg/operator/options"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// run builds its own manager, since that of Karpenter's operator listens on every interface.
func run() error {
	logger := funcr.New(func(_, line string) { fmt.Println(line) }, funcr.Options{LogTimestamp: true})
	log.SetLogger(logger)
	ctx := injection.WithOptionsOrDie(log.IntoContext(context.Background(), logger), options.Injectables...)

	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		return fmt.Errorf("reading KUBECONFIG: %w", err)
	}
	config.QPS = -1
	mgr, err := manager.New(config, manager.Options{
		Metrics:     server.Options{BindAddress: "0"},
		BaseContext: func() context.Context { return ctx },
	})
	if err != nil {
		return err
	}
	if err := addIndexes(ctx, mgr.GetFieldIndexer()); err != nil {
		return err
	}

	kube, now := mgr.GetClient(), clock.RealClock{}
	cloud := &provider{
		kube:    kube,
		cluster: os.Getenv("CLUSTER_NAME"),
		ec2:     ec2{endpoint: os.Getenv("AWS_ENDPOINT_URL"), region: os.Getenv("AWS_REGION"), key: os.Getenv("AWS_ACCESS_KEY_ID")},
	}
	recorder := events.NewRecorder(mgr.GetEventRecorderFor("karpenter"))
	cluster, overlays := state.NewCluster(now, kube, cloud), nodeoverlay.NewInstanceTypeStore()
	for _, controller := range controllers.NewControllers(ctx, mgr, now, kube, recorder, cloud, cloud, cluster, overlays) {
		if err := controller.Register(ctx, mgr); err != nil {
			return err
		}
	}
	return mgr.Start(ctx)
}

type index struct {
	object client.Object
	field  string
	value  client.IndexerFunc
}

func indexOf[T client.Object](object T, field string, value func(T) string) index {
	return index{object, field, func(it client.Object) []string { return []string{value(it.(T))} }}
}

// addIndexes adds the fields by which Karpenter's controllers select from the cache.
func addIndexes(ctx context.Context, indexer client.FieldIndexer) error {
	indexes := []index{
		indexOf(&corev1.Pod{}, "spec.nodeName", func(it *corev1.Pod) string { return it.Spec.NodeName }),
		indexOf(&corev1.Node{}, "spec.providerID", func(it *corev1.Node) string { return it.Spec.ProviderID }),
		indexOf(&storagev1.VolumeAttachment{}, "spec.nodeName", func(it *storagev1.VolumeAttachment) string { return it.Spec.NodeName }),
		indexOf(&karpv1.NodeClaim{}, "status.providerID", func(it *karpv1.NodeClaim) string { return it.Status.ProviderID }),
	}
	for name, part := range map[string]func(*karpv1.NodeClassReference) string{
		"group": func(ref *karpv1.NodeClassReference) string { return ref.Group },
		"kind":  func(ref *karpv1.NodeClassReference) string { return ref.Kind },
		"name":  func(ref *karpv1.NodeClassReference) string { return ref.Name },
	} {
		indexes = append(indexes,
			indexOf(&karpv1.NodeClaim{}, "spec.nodeClassRef."+name, func(it *karpv1.NodeClaim) string { return part(it.Spec.NodeClassRef) }),
			indexOf(&karpv1.NodePool{}, "spec.template.spec.nodeClassRef."+name, func(it *karpv1.NodePool) string { return part(it.Spec.Template.Spec.NodeClassRef) }),
		)
	}
	for _, it := range indexes {
		if err := indexer.IndexField(ctx, it.object, it.field, it.value); err != nil {
			return fmt.Errorf("indexing %s: %w", it.field, err)
		}
	}
	return nil
}
